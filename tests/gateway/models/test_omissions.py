"""The operator is told when prompts differ from those of the model's own template."""

from tests.support.checkpoints import SMOLLM3
from tests.support.service import Service


def test_the_log_names_what_is_written_for_a_template_once_for_all_workers(scripted):
    flags = ("--engine", f"vllm={scripted.url}", "--workers", 2)
    with Service("serve", SMOLLM3, *flags, ready="/metrics") as service:
        [line] = [each for each in service.log().splitlines() if "chat template" in each]
    assert "leaves out past calls and the tags around results" in line


def test_the_log_has_no_word_of_a_template_that_needs_no_help(gateway):
    assert "chat template" not in gateway("qwen3").log()
