"""The peers' processes: python -m benchmarks.race.servers llama|genai FLAGS_AS_JSON"""

import json
import sys
import threading
from concurrent.futures import Future
from functools import reduce
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from queue import SimpleQueue
from typing import Any

from warmfront.engine.cores import usable_cores


def llama(drafts: bool = False, **flags: Any) -> None:
    """llama-server itself, with its own HTTP layer. The wheel takes its flags as attributes."""
    import xllamacpp

    settings = xllamacpp.CommonParams()
    settings.hostnames = ["127.0.0.1"]
    settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = usable_cores()
    if drafts:
        kinds = xllamacpp.common_speculative_type
        settings.speculative.types = [kinds.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE]
    for path, value in flags.items():
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, settings), name, value)
    _server = xllamacpp.Server(settings)
    threading.Event().wait()


def genai(
    path: str, port: int, precision: str | None, memory_tokens: int, draft_tokens: int
) -> None:
    """GenAI's batching pipeline behind the least HTTP that will do, with warmfront's tokenizer."""
    from warmfront.engine.openvino.runtime import ov  # Before GenAI, which must not report either.

    # isort: split
    import numpy as np
    import openvino_genai

    from benchmarks.serve.prompts import MODEL
    from warmfront.models.loading import load_model
    from warmfront.models.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(load_model(MODEL).tokenizer_json)
    (end_id,) = tokenizer.encode("<|im_end|>").ids
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.num_kv_blocks = memory_tokens // 32
    scheduler.max_num_batched_tokens = 1024
    precision = precision or ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").to_string()
    properties = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": "bf16" if precision == "bf16" else "f16",
    }
    if draft_tokens:
        properties["prompt_lookup"] = True
    pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)
    waiting: SimpleQueue[tuple[Any, Any, Future[list[int]]]] = SimpleQueue()

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_response_only(200)
            self.end_headers()

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            ids = list(tokenizer.encode(body["prompt"]).ids)
            settings = openvino_genai.GenerationConfig()
            settings.max_new_tokens, settings.stop_token_ids = body["max_tokens"], {end_id}
            if draft_tokens:
                settings.num_assistant_tokens, settings.max_ngram_size = draft_tokens, 3
            waiting.put((ov.Tensor(np.array([ids], np.int64)), settings, future := Future()))
            reply = future.result()
            text = tokenizer.decode([token for token in reply if token != end_id])
            self.do_GET()
            self.wfile.write(json.dumps([text, len(ids), len(reply)]).encode())

    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    _run_pipeline(pipeline, waiting)


def _run_pipeline(pipeline: Any, waiting: SimpleQueue) -> None:
    """GenAI looks for a cached prefix only as a request is added. So the first of a burst runs
    alone up to its first token, or else every one would compute the same document."""
    from openvino_genai import GenerationStatus

    numbers, running = count(), []
    while True:
        while not running or (any(reply for *_, reply in running) and not waiting.empty()):
            prompt, settings, future = waiting.get()
            running.append((pipeline.add_request(next(numbers), prompt, settings), future, []))
        pipeline.step()
        for handle, future, reply in running:
            while handle.can_read():
                reply += [t for output in handle.read().values() for t in output.generated_ids]
            if handle.get_status() != GenerationStatus.RUNNING:
                future.set_result(reply)
        running = [each for each in running if not each[1].done()]


if __name__ == "__main__":
    {"llama": llama, "genai": genai}[sys.argv[1]](**json.loads(sys.argv[2]))
