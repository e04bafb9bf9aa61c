"""A Qwen3-VL of one layer that reasons in set words, and then names the colour of its images.

Its weights are written, not trained. The tower turns each patch into its strongest channel. The
one attention head averages those over the whole prompt, which decides between the answers. Every
other token follows from the one before it, so a turn that is continued has to see the image too.
"""

import json
import shutil

from tests.engine_adapter.models import HEAD_SIZE
from tests.support import checkpoints
from tests.support.images import PROCESSOR, seeing

REASONING = (
    "Let me look at each patch of this image in turn from its top left corner down to the very"
    " last row and weigh what I find there before giving any name"
)
COLOURS, NO_COLOUR = ["red", "green", "blue"], "nothing"
WIDTH, TOWER_WIDTH = 64, 32
# The first coordinates of the text's width: a patch's colour, and the colour seen so far.
PATCH, SEEN, FIRST_STATE = slice(0, 3), slice(3, 6), 6


def colour_model():
    return checkpoints.cached("engines/models/colours-1", _build)


def _build(into):
    import torch
    from transformers import Qwen3VLForConditionalGeneration

    vocabulary = checkpoints.vocabulary("qwen3")
    network = Qwen3VLForConditionalGeneration(_config(vocabulary)).requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.fill_("norm" in name and name.endswith("weight"))
    tower, text, eye = network.model.visual, network.model.language_model, torch.eye(3)
    tower.patch_embed.proj.weight[:3] = eye[..., None, None, None] / (2 * 16 * 16)
    tower.merger.linear_fc1.weight[:3, :3] = eye
    tower.merger.linear_fc2.weight[PATCH, :3] = eye
    text.layers[0].self_attn.v_proj.weight[:3, PATCH] = eye
    text.layers[0].self_attn.o_proj.weight[SEEN, :3] = eye / 20

    recital = vocabulary.encode(f"{REASONING}</think>\n\n")
    answers = [vocabulary.encode(word)[0] for word in (*COLOURS, NO_COLOUR)]
    steps = [*([token] for token in recital), answers, [vocabulary.markers["<|im_end|>"]]]
    assert len(set(recital)) == len(recital)
    embeddings, head = text.embed_tokens.weight, network.lm_head.weight
    embeddings[:, FIRST_STATE] = 1
    for state, tokens in enumerate(steps, FIRST_STATE):
        head[tokens, state] = 1
        embeddings[tokens] = torch.eye(WIDTH)[state + 1]
    head[answers[:3], SEEN] = eye
    head[answers[3]] *= 1.001
    network.save_pretrained(into)

    for name in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        shutil.copy(seeing("qwen3") / name, into)
    video = PROCESSOR | {"video_processor_type": "Qwen3VLVideoProcessor"}
    del video["image_processor_type"]
    (into / "video_preprocessor_config.json").write_text(json.dumps(video))
    # The Instruct model's template, with the reasoning opened.
    opening, _, ending = checkpoints.template("qwen3_vl").rpartition("assistant\\n")
    (into / "chat_template.jinja").write_text(f"{opening}assistant\\n<think>\\n{ending}")


def _config(vocabulary):
    from transformers import Qwen3VLConfig

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    markers = {"image": "image_pad", "video": "video_pad"}
    markers |= {name: name for name in ("vision_start", "vision_end")}
    return Qwen3VLConfig(
        text_config={
            "vocab_size": len(vocabulary),
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": HEAD_SIZE,
            "max_position_embeddings": 2048,
            "rope_parameters": rope | {"mrope_interleaved": True},
            "eos_token_id": vocabulary.markers["<|im_end|>"],
        },
        vision_config={
            "depth": 1,
            "hidden_size": TOWER_WIDTH,
            "intermediate_size": TOWER_WIDTH,
            "num_heads": 1,
            "out_hidden_size": WIDTH,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
        tie_word_embeddings=False,
        **{f"{name}_token_id": vocabulary.markers[f"<|{text}|>"] for name, text in markers.items()},
    )
