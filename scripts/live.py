"""The main job, for real: run and record on a live Ollama, then replay and diff without it."""

import os
import shlex
import subprocess
import sys
from contextlib import nullcontext

import httpx
import private_ollama

from ollama_agent.wire.host import resolve

PREFERRED = ["qwen2.5:7b", "llama3.2:latest", "smollm2-tools:latest"]
QUESTIONS = {
    ".cache/live/shoes": "How much are the shoes?",
    ".cache/live/hat": "How much is the hat?",
}


def running_model() -> str | None:
    """A local tool-calling model on the Ollama that is already running, if there is one."""
    host = resolve()
    with httpx.Client(
        base_url=host.url, headers=host.headers, trust_env=not host.is_loopback
    ) as http:
        try:
            models = http.get("/api/tags").json()["models"]
            names = [model["name"] for model in models if not model.get("remote_host")]
            for name in [*filter(names.__contains__, PREFERRED), *names]:
                if "tools" in http.post("/api/show", json={"model": name}).json().get(
                    "capabilities", ()
                ):
                    return name
        except (httpx.HTTPError, ValueError, KeyError):
            pass
    return None


def command(*args: str, env: dict[str, str] | None = None, expect: int = 0) -> None:
    print(f"\n$ ollama-agent {shlex.join(args)}", flush=True)
    if subprocess.run([sys.executable, "-m", "ollama_agent", *args], env=env).returncode != expect:
        sys.exit(1)


def main() -> None:
    model = running_model()
    agent = ["--agent", "shop", "--model", model or "smollm2-tools"]
    with nullcontext(dict(os.environ)) if model else private_ollama.running() as env:
        for fixture, question in QUESTIONS.items():
            command("run", *agent, question, "--record", fixture, env=env)
    shoes, hat = QUESTIONS
    command("replay", shoes, *agent, env=env)
    command("show", shoes)
    command("diff", shoes, hat, expect=1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
