"""Start a private Ollama that has the test models, and stop it again.

As a command, it runs its arguments with OLLAMA_HOST set to that server.
"""

import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ollama-agent-live"
WEIGHTS = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILES = [
    "model.safetensors",
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDER_FILES = [*FILES, "modules.json", "1_Pooling/config.json"]
DOWNLOAD_FAILED = 75

# The same weights under three templates: when the tools are shown, and how one is printed.
MODELS = {
    "smollm2-tools": (".Tools", "{{ json $t }}"),
    "smollm2-garbled": (".Tools", '{"type": "function", "function": {{ $t.Function }}}'),
    "smollm2-forgetful": ('and .Tools (eq $last "user")', "{{ json $t }}"),
}


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def find_ollama() -> str:
    private = CACHE / "env/bin/ollama"
    if installed := shutil.which("ollama"):
        return installed
    if not private.exists():
        if not shutil.which("micromamba"):
            sys.exit(
                "Ollama is not installed. Get it from https://ollama.com/download and try again."
            )
        say(f"Downloading Ollama 0.24.0 from conda-forge into {CACHE} (under 100 MB).")
        package = "ollama=0.24.0=cpu*" if sys.platform == "linux" else "ollama=0.24.0"
        create = [
            "micromamba",
            "create",
            "-y",
            "-q",
            "-p",
            CACHE / "env",
            "-c",
            "conda-forge",
            package,
        ]
        if subprocess.run(create).returncode:
            sys.exit("That failed. Get Ollama from https://ollama.com/download and try again.")
    return str(private)


def download(work: Path, repository: str, files: list[str]) -> Path:
    if not (work / "hub").exists():
        subprocess.run([sys.executable, "-m", "venv", work / "hub"], check=True)
        subprocess.run([work / "hub/bin/pip", "install", "-q", "huggingface_hub"], check=True)
    folder = work / repository
    command = [work / "hub/bin/hf", "download", repository, "--local-dir", folder, *files]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        say("The weights could not be downloaded. Check the network and try again.")
        sys.exit(DOWNLOAD_FAILED)
    return folder


def build_embedder(host: str, folder: Path) -> None:
    """Create it through the API: `ollama create` loses the folder of 1_Pooling/config.json."""
    digests = {}
    with httpx.Client(base_url=f"http://{host}/api/", timeout=300, trust_env=False) as api:
        for name in EMBEDDER_FILES:
            data = (folder / name).read_bytes()
            digests[name] = f"sha256:{hashlib.sha256(data).hexdigest()}"
            api.post(f"blobs/{digests[name]}", content=data).raise_for_status()
        model = {"model": "all-minilm", "files": digests, "stream": False}
        api.post("create", json=model).raise_for_status()


def build_models(ollama: str, env: dict[str, str]) -> None:
    def create(name: str, modelfile: str, *flags: str) -> None:
        (work / "Modelfile").write_text(modelfile)
        done = subprocess.run(
            [ollama, "create", name, *flags], cwd=work, env=env, capture_output=True
        )
        if done.returncode:
            sys.exit(f"Could not build {name}: {done.stderr[-400:].decode(errors='replace')}")

    def is_missing(name: str) -> bool:
        return bool(subprocess.run([ollama, "show", name], env=env, capture_output=True).returncode)

    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        work = Path(scratch)
        if is_missing("smollm2-base"):
            say(f"Downloading {WEIGHTS} from Hugging Face (3.4 GB). It takes 8 GB in {CACHE}.")
            download(work, WEIGHTS, FILES)
            say("Building the test models.")
            create("smollm2-base", f"FROM ./{WEIGHTS}\n", "-q", "q8_0")
        if is_missing("all-minilm"):
            build_embedder(env["OLLAMA_HOST"], download(work, EMBEDDER, EMBEDDER_FILES))
        blank = Path(__file__).with_name("template.txt").read_text()
        stops = "PARAMETER stop <|im_end|>\nPARAMETER stop <|im_start|>\n"
        for name, (when, how) in MODELS.items():
            template = blank.replace("@WHEN@", when).replace("@TOOL@", how)
            create(name, f'FROM smollm2-base\nTEMPLATE """{template}"""\n{stops}')


@contextmanager
def running() -> Iterator[dict[str, str]]:
    """Yields the environment in which clients reach the server."""
    (CACHE / "store").mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped too.
    ollama = find_ollama()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {
        **os.environ,
        "OLLAMA_HOST": host,
        "OLLAMA_MODELS": str(CACHE / "store"),
        "OLLAMA_NO_CLOUD": "1",
    }
    log_path = CACHE / f"serve-{os.getpid()}.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen([ollama, "serve"], env=env, stdout=log, stderr=log) as server,
    ):
        try:
            while subprocess.run([ollama, "list"], env=env, capture_output=True).returncode:
                if server.poll() is not None:
                    sys.exit(f"Ollama did not start. See {log_path}.")
                time.sleep(0.2)
            build_models(ollama, env)
            say(f"Started Ollama on {host}.")
            yield env | {"PRIVATE_OLLAMA_PID": str(server.pid)}
        finally:
            server.terminate()
    log_path.unlink()
    say("Stopped Ollama.")


if __name__ == "__main__":
    with running() as environment:
        status = subprocess.run(sys.argv[1:], env=environment).returncode
    sys.exit(status)
