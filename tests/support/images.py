"""Images, weightless checkpoints that can see them, and the ways in which clients send them."""

import asyncio
import base64
import contextlib
import io
import json
import shutil

from PIL import Image

from gateway.request.images import Decoders, NewImages
from tests.support import checkpoints

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def drawn(colour="red", size=(320, 256), format="PNG", mode="RGB", **options):
    """A file's bytes. At the default size it is 80 tokens."""
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, format, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


RED, GREEN, BLUE = (data_url(drawn(colour)) for colour in ("red", "lime", "blue"))


def seeing(format):
    """Qwen3.5 for `qwen3_xml`, and Qwen3-VL for `qwen3`. Do not write to the folder."""

    def fill(into):
        shutil.copytree(checkpoints.folder(format), into, dirs_exist_ok=True)
        config = json.loads((into / "config.json").read_text()) | {"vision_config": {"depth": 1}}
        if format == "qwen3":
            config["model_type"] = "qwen3_vl"
            (into / "chat_template.jinja").write_text(checkpoints.template("qwen3_vl"))
        (into / "config.json").write_text(json.dumps(config))
        (into / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))

    return checkpoints.cached(f"checkpoints-1/seeing-{format}", fill)


def parts(route, *passages):
    """Content in a route's API. A passage with a colon in it is an image's URL."""
    return [_part(route, passage) for passage in passages]


def _part(route, passage):
    if ":" not in passage:
        return {"type": "input_text" if route == "responses" else "text", "text": passage}
    if route == "chat/completions":
        return {"type": "image_url", "image_url": {"url": passage, "detail": "auto"}}
    if route == "responses":
        return {"type": "input_image", "image_url": passage}
    header, _, data = passage.partition(";base64,")
    inline = {"type": "base64", "media_type": header.removeprefix("data:"), "data": data}
    return {"type": "image", "source": inline if data else {"type": "url", "url": passage}}


def user(route, *passages):
    return {"role": "user", "content": parts(route, *passages)}


def looked(route, *results, backwards=False):
    """A turn with a call for each result, and then the results, which are lists of passages."""
    ids = [f"call_{place}" for place in range(len(results))]
    answers = [(id, parts(route, *each)) for id, each in zip(ids, results, strict=True)]
    answers = answers[::-1] if backwards else answers
    function = {"name": "look", "arguments": "{}"}
    if route == "responses":
        return [
            *({"type": "function_call", "call_id": id, **function} for id in ids),
            *({"type": "function_call_output", "call_id": id, "output": c} for id, c in answers),
        ]
    if route == "chat/completions":
        return [
            {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in ids]},
            *({"role": "tool", "tool_call_id": id, "content": c} for id, c in answers),
        ]
    calls = [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in ids]
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": c} for id, c in answers]
    return [{"role": "assistant", "content": calls}, {"role": "user", "content": blocks}]


def history(route, *messages):
    """The field of a request that has these messages."""
    return {"input" if route == "responses" else "messages": list(messages)}


def with_decoding(prepare):
    """What `prepare()` gives once its new images are decoded, as the gateway would do."""

    async def decode(images):
        async with contextlib.aclosing(Decoders()) as decoders:
            await decoders.decode(images)

    try:
        return prepare()
    except NewImages as new:
        asyncio.run(decode(new.images))
    return prepare()


def vast_webp(width, height):
    """A whole lossless image of one colour, in a few bytes whatever its size."""
    data = bytearray(drawn(size=(1, 1), format="WEBP", lossless=True))
    data[21:25] = (width - 1 | height - 1 << 14).to_bytes(4, "little")
    return data_url(data, "image/webp")
