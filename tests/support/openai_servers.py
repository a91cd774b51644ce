"""Loopback servers that answer in the forms that the real ones' sources give.

Their model recites one script. They test our side of each dialect, and prove nothing about theirs,
but tests/vllm/test_mock.py holds vLLM's against the real one's replies.
Run as a program with a model folder and a port, this file is a plain server.
"""

import contextlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Tokenizer

SCRIPT = " It is 世界. The end"
END = 2


class Plain:
    owner = "someone"
    # How many of a reply's tokens were drafts, if it speculates.
    accepted = None

    def __init__(self, model_dir):
        self.tokenizer = Tokenizer.from_file(f"{model_dir}/tokenizer.json")
        self.script = [*self.tokenizer.encode(SCRIPT).ids, END]
        self.pages = {"/v1/models": {"data": [self.card("served")]}}
        self.bodies, self.keys, self.seen = [], [], []

    def card(self, name):
        return {"id": name, "owned_by": self.owner, "max_model_len": 512}

    def handle(self, http):
        self.keys.append(http.headers["Authorization"])
        if http.command == "GET":
            page = self.pages.get(http.path)
            return http.send(200, page) if page else http.send(404, {"detail": "Not Found"})
        body = json.loads(http.rfile.read(int(http.headers["Content-Length"])))
        self.bodies.append(body)
        if http.path == "/v1/chat/completions":
            return http.send(200, self.chat(body))
        if problem := self.refusal(http.path, body):
            return http.send(400, self.error(problem))
        events = self.events(body)
        if not body["stream"]:
            return http.send(200, events[0])
        lines = [*map(json.dumps, events), "[DONE]"]
        return http.send(200, "".join(f"data: {line}\n\n" for line in lines))

    def chat(self, body):
        """It says what its grammar allows, and has no parser."""
        grammar = body.get("ebnf") or body["response_format"]["ebnf"]
        text = json.loads(grammar.removeprefix("root ::= "))
        tokens = [{"token": piece} for piece in (*text, "<|im_end|>")]
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        return {"choices": [choice | {"logprobs": body.get("logprobs") and {"content": tokens}}]}

    def error(self, message):
        return {"object": "error", "message": message}

    def refusal(self, path, body):
        return None if path == "/v1/completions" else "no such endpoint"

    def read(self, prompt):
        """The prompt's ids, and how many of them were seen before."""
        ids = self.tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        self.seen.append(ids)
        return ids, len(ids) - 1 if self.seen.count(ids) > 1 else 0

    def text(self, count, stop=()):
        text = self.tokenizer.decode(self.script[:count]).rstrip("\ufffd")
        return text.split(stop[0])[0] if stop else text

    def spans(self, limit, stop, stream):
        """The start and end of each event in the script, with its finish reason."""
        stops = [n for n in range(len(self.script)) if stop and stop[0] in self.text(n)]
        natural = min([len(self.script), *stops])
        end, reason = (natural, "stop") if natural <= limit else (limit, "length")
        cuts = range(end) if stream else [0]
        return [*((n, n + 1, None) for n in cuts[:-1]), (cuts[-1], end, reason)]

    def top(self, position, k):
        own = {self.script[position]: -0.125 * (position + 1)}
        return own | {40000 + rank: -4.0 - rank for rank in range(1, k)}

    def events(self, body):
        ids, cached = self.read(body["prompt"])
        stop, events = body.get("stop"), []
        for start, end, reason in self.spans(body["max_tokens"], stop, body["stream"]):
            text = self.text(end, stop)[len(self.text(start, stop)) :]
            choice = {"index": 0, "text": text, "finish_reason": reason}
            events.append({"choices": [choice | self.extras(body, ids, start, end)]})
        if body["stream"]:
            events.append({"choices": []})
        events[-1]["usage"] = {"prompt_tokens": len(ids), **self.details(cached)}
        return events

    def extras(self, body, ids, start, end):
        return {}

    def details(self, cached):
        return {}


class VLLM(Plain):
    owner = "vllm"
    max_logprobs, block = 20, 16
    # As with --enable-prompt-tokens-details, and VLLM_ALLOW_RUNTIME_LORA_UPDATING.
    tells_details, loads_adapters = True, False

    def __init__(self, model_dir):
        super().__init__(model_dir)
        self.pages["/version"] = {"version": "0.32.0"}
        self.pages["/metrics"] = (
            "# TYPE vllm:cache_config_info gauge\n"
            'vllm:cache_config_info{block_size="16",cache_dtype="auto",num_gpu_blocks="100"} 1.0\n'
        )

    def card(self, name):
        return super().card(name) | {"root": "/models", "parent": None}

    def add_adapter(self, name, root):
        card = self.card(name) | {"root": root, "parent": "served", "max_model_len": None}
        self.pages["/v1/models"]["data"].append(card)

    def handle(self, http):
        if not http.path.endswith("load_lora_adapter"):
            return super().handle(http)
        body = json.loads(http.rfile.read(int(http.headers["Content-Length"])))
        if not self.loads_adapters:
            return http.send(404, {"detail": "Not Found"})
        cards = self.pages["/v1/models"]["data"]
        cards[:] = [card for card in cards if card["id"] != body["lora_name"]]
        if "lora_path" in body:
            self.add_adapter(body["lora_name"], body["lora_path"])
        return http.send(200, "Success")

    def error(self, message):
        return {"error": {"message": message, "code": 400}}

    def read(self, prompt):
        """It reuses whole blocks only."""
        ids, cached = super().read(prompt)
        return ids, cached // self.block * self.block

    def events(self, body):
        events = super().events(body)
        if self.accepted is not None:
            drafts = {"num_accepted_draft_tokens": self.accepted}
            events[-1]["metrics"] = {"speculative_decoding": drafts}
        return events

    def refusal(self, path, body):
        too_many = body.get("logprobs", 0) > self.max_logprobs
        return "greater than max allowed" if too_many else super().refusal(path, body)

    def extras(self, body, ids, start, end):
        found = {}
        if body.get("return_token_ids"):
            found["token_ids"] = self.script[start:end]
            found["prompt_token_ids"] = ids if start == 0 else None
        if "logprobs" in body and body.get("return_tokens_as_token_ids"):
            tops = [self.top(n, body["logprobs"]) for n in range(start, end)]
            named = [{f"token_id:{t}": value for t, value in top.items()} for top in tops]
            found["logprobs"] = {"top_logprobs": named}
        if "prompt_logprobs" in body:
            found["prompt_logprobs"] = [None, *({t: {"logprob": -t, "rank": 9}} for t in ids[1:])]
        return found

    def details(self, cached):
        return {"prompt_tokens_details": {"cached_tokens": cached}} if self.tells_details else {}


class Trtllm(Plain):
    owner = "tensorrt_llm"
    fields = frozenset(
        """model prompt best_of echo frequency_penalty logit_bias logprobs max_tokens n
        presence_penalty seed stop stream stream_options suffix temperature top_p user lora_request
        use_beam_search top_k top_p_min min_p repetition_penalty length_penalty early_stopping
        stop_token_ids include_stop_str_in_output ignore_eos min_tokens skip_special_tokens
        spaces_between_special_tokens truncate_prompt_tokens return_context_logits detokenize
        add_special_tokens response_format disaggregated_params""".split()  # noqa: SIM905
    )

    def __init__(self, model_dir, version="1.3.0", engine_flow=False):
        super().__init__(model_dir)
        self.pages["/version"] = {"version": version}
        self.engine_flow = engine_flow

    def card(self, name):
        return {"id": name, "owned_by": self.owner}

    def refusal(self, path, body):
        unknown = set(body) - self.fields
        return f"extra inputs: {unknown}" if unknown else super().refusal(path, body)

    def extras(self, body, ids, start, end):
        word = next((word for word in body.get("stop", ()) if word in self.text(end)), None)
        if word and not body.get("include_stop_str_in_output"):
            end -= len(self.tokenizer.encode(word).ids)
        steps = [n for n in range(start, end) if not self.engine_flow or self.script[n] != END]
        rate = self.accepted and len(self.script) / (len(self.script) - self.accepted)
        found = {"stop_reason": word, "token_ids": None, "avg_decoded_tokens_per_iter": rate}
        if not body.get("detokenize", True):
            found |= {"text": "", "token_ids": [self.script[n] for n in steps]}
        if body.get("logprobs"):
            found["logprobs"] = {"token_logprobs": [self.top(n, 1)[self.script[n]] for n in steps]}
        return found


class SGLang(Plain):
    owner = "sglang"

    def __init__(self, model_dir):
        super().__init__(model_dir)
        self.pages["/get_server_info"] = {
            "version": "0.5.3",
            "max_running_requests": None,
            "max_total_num_tokens": 9000,
            "page_size": 1,
            "model_path": "/models",
            "dtype": "auto",
            "quantization": None,
            "kv_cache_dtype": "auto",
            **dict.fromkeys(("tp_size", "pp_size", "ep_size"), 1),
            "internal_states": [{"effective_max_running_requests_per_dp": 48}],
        }

    def refusal(self, path, body):
        return None if path == "/generate" else "no such endpoint"

    def events(self, body):
        ids, cached = self.read(body.get("text") or body["input_ids"])
        settings, k, events = body["sampling_params"], body["top_logprobs_num"], []
        stop = settings.get("stop")
        for _, end, reason in self.spans(settings["max_new_tokens"], stop, body["stream"]):
            tops = [[(v, t, None) for t, v in self.top(n, k).items()] for n in range(end)]
            meta = {
                "finish_reason": reason and {"type": reason},
                "prompt_tokens": len(ids),
                "cached_tokens": cached,
            }
            if self.accepted and reason:
                meta["spec_verify_ct"] = end - 1 - self.accepted
            if body["return_logprob"]:
                meta["output_token_logprobs"] = [top[0] for top in tops]
                meta |= {"output_top_logprobs": tops} if k else {}
            events.append({"text": self.text(end, stop), "meta_info": meta})
        return events


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.server.app.handle(self)

    do_POST = do_GET

    def send(self, status, value, **headers):
        data = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, app, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.app = app


@contextlib.contextmanager
def serving(app):
    """Yields the URL. `app.handle` may be replaced meanwhile."""
    with Server(app) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    print("pid", os.getpid(), sys.argv[1:], os.environ.get("TRTLLM_TEST_API_KEY"), flush=True)
    Server(Plain(sys.argv[1]), int(sys.argv[2])).serve_forever()
