"""Loopback servers that answer in the forms that the real ones' sources give.

Their model recites one script. They test our side of each dialect, and prove nothing about theirs,
but test_mock.py in tests/vllm and tests/sglang holds those two against the real ones' replies.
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
# Longer than the chat suite's own limit for a reply.
FREE_THOUGHT = "Let me see. " * 60


def only_text(grammar):
    return json.loads(grammar.removeprefix("root ::= "))


def fitting_text(schema):
    """A schema without keywords that a grammar knows, such as OpenAI's wrapper, allows any JSON."""
    return json.dumps(schema["enum"][0] if "enum" in schema else {"any": "thing"})


class Plain:
    owner = "someone"
    # How many of a reply's tokens were drafts, if it speculates.
    accepted = None
    reasoning_parser = None
    # The routes that load and unload an adapter start with this, where they are switched on.
    adapter_routes = None

    def __init__(self, model_dir):
        self.tokenizer = Tokenizer.from_file(f"{model_dir}/tokenizer.json")
        self.script = [*self.tokenizer.encode(SCRIPT).ids, END]
        self.pages = {"/v1/models": {"data": [self.card("served")]}}
        self.bodies, self.keys, self.seen = [], [], []

    def card(self, name):
        return {"id": name, "owned_by": self.owner, "max_model_len": 512}

    def add_adapter(self, name, root):
        card = self.card(name) | {"root": root, "parent": "served", "max_model_len": None}
        self.pages["/v1/models"]["data"].append(card)

    def change_adapters(self, http, body):
        if http.path.rpartition("/")[0] != self.adapter_routes:
            return http.send(404, {"detail": "Not Found"})
        cards = self.pages["/v1/models"]["data"]
        cards[:] = [card for card in cards if card["id"] != body["lora_name"]]
        if "lora_path" in body:
            self.add_adapter(body["lora_name"], body["lora_path"])
        return http.send(200, "Success")

    def handle(self, http):
        self.keys.append(http.headers["Authorization"])
        if http.command == "GET":
            page = self.pages.get(http.path)
            return http.send(200, page) if page else http.send(404, {"detail": "Not Found"})
        body = json.loads(http.rfile.read(int(http.headers["Content-Length"])))
        if http.path.endswith("load_lora_adapter"):
            return self.change_adapters(http, body)
        self.bodies.append(body)
        chats = http.path == "/v1/chat/completions"
        if problem := self.chat_refusal(body) if chats else self.refusal(http.path, body):
            return http.send(400, self.error(problem))
        events = [self.chat(body)] if chats else self.events(body)
        if not body.get("stream"):
            return http.send(200, events[0])
        lines = [*map(json.dumps, events), "[DONE]"]
        return http.send(200, "".join(f"data: {line}\n\n" for line in lines))

    def chat(self, body):
        """Reply in one event. The only parser is for reasoning that the prompt has opened."""
        whole = [*self.tokenizer.encode(self.chat_text(body)).ids, END]
        ids = whole[: body["max_tokens"]]
        text = self.tokenizer.decode(ids)
        message = {"content": text}
        if self.reasoning_parser:
            reasoning, _, content = text.partition("</think>")
            message = {"reasoning_content": reasoning, "content": content}
        tokens = [{"token": self.tokenizer.decode([token], False)} for token in ids]
        choice = {
            "delta" if body.get("stream") else "message": message,
            "finish_reason": "stop" if ids == whole else "length",
            "logprobs": body.get("logprobs") and {"content": tokens},
        }
        usage = {"completion_tokens": len(ids)}
        return {"choices": [choice | self.chat_extras(body, ids)], "usage": usage}

    def chat_text(self, body):
        """Return what the model writes under the request's grammar."""
        return SCRIPT

    def after_thinking(self, text):
        """A reasoning parser lets the model think freely before a grammar applies."""
        return f"{FREE_THOUGHT}</think>{text}" if self.reasoning_parser else text

    def chat_refusal(self, body):
        return None

    def chat_extras(self, body, ids):
        return {}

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

    def detokenized(self, text):
        """A test puts a fault of the detokenizer here."""
        return text

    def stops_at(self, count, word, body):
        """Return whether `word` ends the reply after this many tokens."""
        return word in self.text(count)

    def spans(self, limit, stop, body):
        """The start and end of each event in the script, with its finish reason."""
        stops = [n for n in range(len(self.script)) if stop and self.stops_at(n, stop[0], body)]
        natural = min([len(self.script), *stops])
        end, reason = (natural, "stop") if natural <= limit else (limit, "length")
        cuts = range(end) if body["stream"] else [0]
        return [*((n, n + 1, None) for n in cuts[:-1]), (cuts[-1], end, reason)]

    def top(self, position, k):
        own = {self.script[position]: -0.125 * (position + 1)}
        return own | {40000 + rank: -4.0 - rank for rank in range(1, k)}

    def events(self, body):
        ids, cached = self.read(body["prompt"])
        stop, events = body.get("stop"), []
        for start, end, reason in self.spans(body["max_tokens"], stop, body):
            text = self.detokenized(self.text(end, stop)[len(self.text(start, stop)) :])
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
    # As with --enable-prompt-tokens-details.
    tells_details = True

    def __init__(self, model_dir):
        super().__init__(model_dir)
        self.pages["/version"] = {"version": "0.32.0"}
        self.pages["/metrics"] = (
            "# TYPE vllm:cache_config_info gauge\n"
            'vllm:cache_config_info{block_size="16",cache_dtype="auto",num_gpu_blocks="100"} 1.0\n'
        )

    def card(self, name):
        return super().card(name) | {"root": "/models", "parent": None}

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

    # As with MTP or Eagle3 in one model, `speculative_config.enable_penalty`, and xgrammar.
    speculates, enable_penalty, has_structural_tags = False, False, True
    # As kv_cache_config.enable_block_reuse, and the width of the model's logits.
    reuses, vocabulary = True, 49152

    def __init__(self, model_dir, version="1.3.0", engine_flow=False, disaggregated=False):
        super().__init__(model_dir)
        self.pages["/version"] = {"version": version}
        self.engine_flow = engine_flow
        self.before_1_3 = version.startswith(("1.0", "1.1.", "1.2"))
        self.disaggregated = disaggregated
        self.counts_reuse = not version.startswith(("1.0", "1.1."))
        if disaggregated:
            if not version.startswith("1.4"):
                del self.pages["/v1/models"]
            self.pages |= {"/cluster_info": "{}", "/health": "ready"}

    def card(self, name):
        return {"id": name, "owned_by": self.owner}

    def read(self, prompt):
        ids, cached = super().read(prompt)
        # Before the proxy reported the prefill server's count, the decode server's came back.
        if self.disaggregated and self.before_1_3:
            return ids, len(ids)
        return ids, cached if self.reuses else 0

    def details(self, cached):
        return {"prompt_tokens_details": {"cached_tokens": cached}} if self.counts_reuse else {}

    def events(self, body):
        events = super().events(body)
        usage, choice = events[-1]["usage"], events[0]["choices"][0]
        usage["completion_tokens"] = min(len(self.script), body["max_tokens"])
        if body.get("return_context_logits") and not self.disaggregated:
            # A cached prefix has no rows. Each other token's row favours that token itself.
            ids = self.seen[-1][usage["prompt_tokens_details"]["cached_tokens"] :]
            rows = [[0.0] * token + [9.0] + [0.0] * (self.vocabulary - token - 1) for token in ids]
            choice["context_logits"] = rows
        # The proxy streams nothing of a reply that the prefill server's one token ends.
        if self.disaggregated and body["stream"] and choice["finish_reason"] == "stop":
            return []
        return events

    def refusal(self, path, body):
        unknown = set(body) - self.fields
        if unknown:
            return f"extra inputs: {unknown}"
        return self.speculation_refusal(body) or super().refusal(path, body)

    def speculation_refusal(self, body):
        neutral = {"logprobs": 0, "min_tokens": 0}
        if not self.enable_penalty:
            neutral |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        active = [name for name, value in neutral.items() if body.get(name, value) != value]
        return self.speculates and active and f"{active} with one-model speculative decoding"

    def chat_refusal(self, body):
        kind = body.get("response_format", {}).get("type")
        if kind == "structural_tag" and not self.has_structural_tags:
            return "unsupported guide type"
        return self.speculation_refusal(body)

    def chat_text(self, body):
        form = body.get("response_format", {"type": "text"})
        if form["type"] == "structural_tag":
            return form["format"]["value"]
        if form["type"] == "ebnf":
            return self.after_thinking(only_text(form["ebnf"]))
        if form["type"] == "json_schema":
            wrapper = form["json_schema"]
            form = {"schema": wrapper if self.before_1_3 else wrapper["schema"]}
        return self.after_thinking(fitting_text(form["schema"]) if "schema" in form else SCRIPT)

    def stops_at(self, count, word, body):
        """Unless it detokenises, it matches only the word's own tokens."""
        if body.get("detokenize", True):
            return super().stops_at(count, word, body)
        if body.get("ignore_eos") and not self.before_1_3:
            return False
        ids = self.tokenizer.encode(word).ids
        return self.script[:count][-len(ids) :] == ids

    def extras(self, body, ids, start, end):
        word = next((w for w in body.get("stop", ()) if self.stops_at(end, w, body)), None)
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
        self.pages["/server_info"] = {
            "version": "0.5.16",
            "max_running_requests": None,
            "max_total_num_tokens": 9000,
            "max_req_input_len": 506,
            "page_size": 1,
            "model_path": "/models",
            "dtype": "auto",
            "quantization": None,
            "kv_cache_dtype": "auto",
            **dict.fromkeys(("tp_size", "pp_size", "ep_size"), 1),
            "internal_states": [{"effective_max_running_requests_per_dp": 48}],
        }

    def error(self, message):
        return {"error": {"message": message}}

    def refusal(self, path, body):
        if "lora_path" in body and body["lora_path"] not in str(self.pages["/v1/models"]):
            return "Got LoRA adapter that has never been loaded"
        return None if path == "/generate" else "no such endpoint"

    @property
    def reasoning_parser(self):
        return self.pages["/server_info"].get("reasoning_parser")

    def enable_lora(self):
        self.adapter_routes = ""
        self.pages["/server_info"] |= {"enable_lora": True, "max_loras_per_batch": 3}

    def chat_refusal(self, body):
        wants_ids = body.get("return_meta_info") or body.get("return_prompt_token_ids")
        return wants_ids and body.get("stream") and "ids are not supported with streaming"

    def chat_text(self, body):
        if "response_format" in body:
            return self.after_thinking(
                fitting_text(body["response_format"]["json_schema"]["schema"])
            )
        return self.after_thinking(only_text(body["ebnf"]) if "ebnf" in body else SCRIPT)

    def chat_extras(self, body, ids):
        meta = {"output_token_logprobs": [(-0.5, token, "") for token in ids]}
        return {"meta_info": meta} if body.get("return_meta_info") else {}

    def events(self, body):
        ids, cached = self.read(body.get("text") or body["input_ids"])
        settings, k, events = body["sampling_params"], body["top_logprobs_num"], []
        stop = settings.get("stop")
        is_incremental = self.pages.get("/server_info", {}).get("incremental_streaming_output")
        for start, end, reason in self.spans(settings["max_new_tokens"], stop, body):
            first = start if is_incremental else 0
            tops = [[(v, t, None) for t, v in self.top(n, k).items()] for n in range(first, end)]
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
            if body.get("logprob_start_len") == 0:
                # The first token has no logprob, and the vocabulary's last id is reported as 0.
                last = self.tokenizer.get_vocab_size() - 1
                scored = [(-token, 0 if token == last else token, None) for token in ids[1:]]
                meta["input_token_logprobs"] = [(None, ids[0], None), *scored]
                rivals = [(-1.0 - rank, 40000 + rank, None) for rank in range(k)]
                meta |= {"input_top_logprobs": [None, *[rivals] * len(scored)]} if k else {}
            event = {"text": self.text(end, stop)[len(self.text(first, stop)) :], "meta_info": meta}
            if body.get("return_prompt_token_ids"):
                event["prompt_token_ids"] = ids
            events.append(event)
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
    folder, port, *flags = sys.argv[1:]
    app = Trtllm(folder, disaggregated=True) if "disaggregated" in flags else Plain(folder)
    Server(app, int(port)).serve_forever()
