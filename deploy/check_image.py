"""What `make image-check` runs inside the image, as the image's own user. It needs no network."""

import json
import os
import subprocess
from pathlib import Path

import tokenizers
import transformers
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

CONFIG = """
run_dir: tuned
task: {name: causal_lm, model: model, train: demo/test.txt, lora: {rank: 2}}
stop: {max_updates: 1}
"""


def save_small_model(folder: str) -> None:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(["demo/test.txt"], 300, special_tokens=["<end>"], show_progress=False)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def finished_updates(run: str) -> int:
    status = json.loads(subprocess.check_output(["distsess", "status", run, "--json"]))
    assert status["state"] == "finished", status
    return status["spent"]["updates"]


assert os.getuid() == 1000, "the RayJob's pods run as user 1000"
subprocess.run(["distsess", "demo"], check=True)
save_small_model("model")
Path("tune.yaml").write_text(CONFIG)
subprocess.run(["distsess", "train", "tune.yaml"], check=True)
assert finished_updates("tuned") == 1

# MLflow imports its S3 client only when it first needs one. Making one sends no request.
os.environ |= {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}
get_artifact_repository("s3://bucket/artifacts")._get_s3_client()

# KubeRay starts Ray in a login shell, and its probes may call wget.
subprocess.run(["bash", "-lec", "ray --version; type wget g++"], check=True)
print(f"The image works: {finished_updates('demo/run')} updates of the demo and 1 of causal_lm.")
