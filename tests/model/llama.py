"""Downloads a small chat model, converts it for llama.cpp, and serves it on loopback."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx
import ml_dtypes  # noqa: F401  It gives numpy the bfloat16 in which the weights are stored.
import psutil
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from tests.support.helpers import eventually

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# The model's own template leaves tools out. llama.cpp learns from this one how to read a call.
TEMPLATE = """\
{% if tools %}
<|im_start|>system
You are a helpful assistant with these tools:
{% for each in tools %}
{{ each | tojson }}
{% endfor %}
To use a tool, reply with:
<tool_call>
{"name": "<tool name>", "arguments": <JSON object>}
</tool_call><|im_end|>
{% endif %}
{% for each in messages %}
{% if each.role == "tool" %}
<|im_start|>user
Result: {{ each.content }}
What was the result?<|im_end|>
{% else %}
<|im_start|>{{ each.role }}
{{ each.content or "" }}{% for made in each.tool_calls or [] %}
<tool_call>
{"name": "{{ made.function.name }}", "arguments": {{ made.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


@contextmanager
def serving(cache):
    """Run llama-server, and give its address. The converted model and the log stay in the folder `cache`."""
    program = shutil.which("llama-server")
    assert program, "llama-server is not on PATH. Install llama.cpp, for example from conda-forge."
    model, log = cache / f"{Path(MODEL).name}.gguf", cache / "llama-server.log"
    if not model.exists():
        # A conversion that is interrupted must not pass for a model.
        convert(model.with_suffix(".part")).rename(model)

    command = [program, "--model", model, "--jinja", "--chat-template", TEMPLATE, "--temp", "0"]
    command += ["--host", "127.0.0.1", "--port", "0", "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "1024"]
    with log.open("w") as output:
        server = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    def address_once_ready():
        assert server.poll() is None, f"llama-server ended:\n{log.read_text()}"
        for each in server.net_connections():
            address = f"http://127.0.0.1:{each.laddr.port}"
            if (
                each.status == psutil.CONN_LISTEN
                and httpx.get(f"{address}/health", trust_env=False).is_success
            ):
                return address
        return None

    try:
        yield eventually(address_once_ready)
    finally:
        if server.poll() is None:
            server.kill()
        server.wait()


def convert(target):
    """Write the model to `target` as GGUF, the only format that llama.cpp reads, and return that path."""
    config, writer = download_json("config.json"), gguf.GGUFWriter(target, arch="llama")
    for key, add in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_hidden_layers": writer.add_block_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
    }.items():
        add(config[key])
    add_tokenizer(writer)
    add_weights(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def add_tokenizer(writer):
    tokenizer = download_json("tokenizer.json")
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(texts)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[number] for number in range(len(texts))])
    writer.add_token_types(kinds)
    writer.add_token_merges(tokenizer["model"]["merges"])


def add_weights(writer, config):
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_a_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for key, stored in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        layer, weights = key.removesuffix(".weight"), stored.astype("float32")
        if layer.endswith(("q_proj", "k_proj")):
            # To encode positions, Hugging Face pairs a head's two halves, and llama.cpp pairs neighbours.
            halves = weights.reshape(-1, 2, half_a_head, config["hidden_size"])
            weights = halves.transpose(0, 2, 1, 3).reshape(stored.shape)
        kind = gguf.GGMLQuantizationType["F32" if weights.ndim == 1 else "Q8_0"]
        writer.add_tensor(f"{renamed[layer]}.weight", gguf.quantize(weights, kind), raw_dtype=kind)


def download_json(name):
    return json.loads(Path(hf_hub_download(MODEL, name)).read_bytes())
