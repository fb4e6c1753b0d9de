"""torchtitan's small Llama on a mesh, with a made-up text and tokenizer where it looks for them."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.models.llama3.config_registry import llama3_debugmodel


def on_a_mesh():
    words = [f"w{number}" for number in range(2000)]
    for folder in ("c4_test", "tokenizer"):
        Path("tests/assets", folder).mkdir(parents=True, exist_ok=True)
    line = json.dumps({"text": " ".join(words)}) + "\n"
    Path("tests/assets/c4_test/data.json").write_text(line * 500)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tests/assets/tokenizer/tokenizer.json")
    special = {"bos_token": "w1", "eos_token": "w2"}
    Path("tests/assets/tokenizer/tokenizer_config.json").write_text(json.dumps(special))
    config = llama3_debugmodel()
    config.parallelism.tensor_parallel_degree = config.parallelism.pipeline_parallel_degree = 2
    config.training.disable_cuda_graphs = True  # It has none for pipelines.
    return config
