"""Scores a model with lm-eval through `serve` and through transformers, on two made-up tasks.

python -m benchmarks.serve.quality [--lm-eval PATH] [SERVE OPTION...]

PATH is the command of an environment with `lm-eval[api]`, PyTorch and transformers. Both sides
compute in 32 bits, so that a difference is no matter of rounding.
"""

import argparse
import json
import os
import random
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.serve.client import serving
from benchmarks.serve.figures import target
from benchmarks.serve.prompts import MODEL

_THINGS = ["apples", "nails", "candles", "spoons", "maps", "bricks", "ropes", "lamps"]
_PLACES = ["cellar", "attic", "barn", "kitchen", "garden", "office", "harbour", "library"]
_TASKS = {
    "places": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[label]}}",
        "metric_list": [
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}
        ],
    },
}


def write_tasks(folder: Path) -> None:
    rng, lines = random.Random(1), []
    for _ in range(60):
        things, places, label = rng.sample(_THINGS, 4), rng.sample(_PLACES, 4), rng.randrange(4)
        facts = (
            f"The {thing} are kept in the {place}."
            for thing, place in zip(things, places, strict=True)
        )
        text = f"{' '.join(facts)} To find the {things[label]}, go to the"
        lines.append(json.dumps({"text": text, "choices": places, "label": label}))
    (folder / "items.jsonl").write_text("\n".join(lines))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
    }
    for name, task in _TASKS.items():
        task = {"task": name, "test_split": "test", "doc_to_text": "text", **source, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(task))


def scores(command: str, folder: Path, kind: str, arguments: str) -> dict[str, float]:
    words = [
        command,
        "--model",
        kind,
        "--model_args",
        arguments,
        "--device",
        "cpu",
        "--batch_size",
        "8",
    ]
    words += [
        "--tasks",
        ",".join(_TASKS),
        "--include_path",
        str(folder),
        "--output_path",
        str(folder / kind),
    ]
    quiet = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "sets"),
    }
    done = subprocess.run(
        words, env=os.environ | quiet | {"OPENAI_API_KEY": "any"}, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    results = json.loads(next((folder / kind).rglob("results*.json")).read_text())["results"]
    return {
        "accuracy": results["places"]["acc,none"],
        "perplexity": results["last_word"]["perplexity,none"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lm-eval", default="lm-eval", metavar="PATH")
    arguments, flags = parser.parse_known_args()
    with TemporaryDirectory() as name, serving("--precision", "f32", *flags) as server:
        write_tasks(folder := Path(name))
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        ours = scores(
            arguments.lm_eval, folder, "local-completions", f"model={MODEL},base_url={url}"
        )
        theirs = scores(arguments.lm_eval, folder, "hf", f"pretrained={MODEL},dtype=float32")
    for metric, value in ours.items():
        print(f"  {metric}: {value:.4f} through serve, {theirs[metric]:.4f} through transformers")
        target(
            f"difference in {metric}, percent", abs(value / theirs[metric] - 1) * 100, at_most=0.5
        )


if __name__ == "__main__":
    main()
