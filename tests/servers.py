"""llama-server and Ollama, from scripts/setup, each on a port of its own on loopback."""

import contextlib
import os
import socket
import subprocess
import time

import pytest
import requests
import torch

from harness import CACHE


def program(name):
    path = CACHE / ("ollama" if name == "ollama" else "llama-cpp") / "bin" / name
    if not path.exists():
        pytest.skip(f"needs {name}, which `scripts/setup test` installs")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Client:
    def __init__(self, port):
        self.port = port
        self.session = requests.Session()
        self.session.trust_env = False  # No proxy.

    def get(self, route):
        """Nothing, until the server is ready."""
        with contextlib.suppress(requests.ConnectionError):
            answer = self.session.get(f"http://127.0.0.1:{self.port}{route}")
            return answer.json() if answer.ok else None
        return None

    def post(self, route, **body):
        answer = self.session.post(f"http://127.0.0.1:{self.port}{route}", json=body)
        assert answer.ok, answer.text
        return answer.json()


@contextlib.contextmanager
def serving(command, client, route, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        while not client.get(route):
            assert process.poll() is None, log.read_text()[-3000:]
            time.sleep(0.02)
        yield client
    finally:
        process.terminate()
        process.wait()


class LlamaServer(Client):
    def tokenize(self, text, add_special=False):
        return self.post("/tokenize", content=text, add_special=add_special)["tokens"]

    def prompt_ids(self, messages):
        return self.tokenize(self.post("/apply-template", messages=messages)["prompt"], True)

    def next_log_probabilities(self, ids, vocabulary):
        answer = self.post(
            "/completion", prompt=ids, n_predict=1, n_probs=vocabulary, cache_prompt=False
        )
        values = torch.full([vocabulary], torch.nan)
        for token in answer["completion_probabilities"][0]["top_logprobs"]:
            values[token["id"]] = token["logprob"]
        return values

    def reply(self, messages, **options):
        answer = self.post("/v1/chat/completions", messages=messages, **options)
        return answer["choices"][0]["message"]["content"]


def llama_server(file, *words):
    client = LlamaServer(free_port())
    command = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", client.port]
    command += ["--offline", "--no-warmup", "--fit", "off", "-np", 1, "-t", 1, "-c", 512, *words]
    return serving(list(map(str, command)), client, "/health", file.with_suffix(".log"))


class Ollama(Client):
    def create(self, name, modelfile):
        command = [program("ollama"), "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def chat(self, name, messages, **body):
        return self.post("/api/chat", model=name, messages=messages, stream=False, **body)

    def prompt(self, name, messages):
        return self.chat(name, messages, _debug_render_only=True)["_debug_info"][
            "rendered_template"
        ]

    def likeliest_next(self, name, text):
        """The log-probabilities of the likeliest tokens after `text`, in order."""
        options = {"num_thread": 1, "num_predict": 1, "num_ctx": 64}
        wanted = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": 10}
        answer = self.post(
            "/api/generate", model=name, prompt=text, options=options, keep_alive=0, **wanted
        )
        return torch.tensor([token["logprob"] for token in answer["logprobs"][0]["top_logprobs"]])

    def reply(self, name, messages, **options):
        return self.chat(name, messages, options={"num_thread": 1} | options)["message"]["content"]


def ollama(folder):
    client = Ollama(free_port())
    client.variables = os.environ | {
        "HOME": str(folder),
        "OLLAMA_HOST": f"127.0.0.1:{client.port}",
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_NO_CLOUD": "1",
    }
    command = [program("ollama"), "serve"]
    return serving(command, client, "/api/version", folder / "ollama.log", env=client.variables)
