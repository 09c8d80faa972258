"""Measure the CPU time and peak memory of `proxy` and `import`, start-up included."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import httpx
import yaml
from harness import print_table

SIZES = (2, 100, 1000)
PATH = "/v1/chat/completions"
COMMAND = [sys.executable, "-m", "ollama_agent"]


def request(number: int, call_id: str = "recorded") -> str:
    """2 kB, and the same as every other but for a tool's result."""
    call = {"id": call_id, "function": {"name": "get_price", "arguments": '{"item": "hat"}'}}
    messages = [
        {"role": "system", "content": "Be brief. " * 170},
        {"role": "user", "content": "How much is the hat?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": f"{number} rupees"},
    ]
    return json.dumps({"model": "m", "stream": True, "messages": messages})


def response() -> str:
    choices = [{"delta": {"content": " word"}}] * 49 + [{"delta": {}, "finish_reason": "stop"}]
    chunks = (json.dumps({"model": "m", "choices": [choice]}) for choice in choices)
    return "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"])


def start_proxy(*args: object) -> tuple[subprocess.Popen[str], str]:
    command = [*COMMAND, "proxy", "--port", "0", *map(str, args)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    return process, process.stderr.readline().rpartition("=")[2].strip()


def cost(process: subprocess.Popen[str]) -> str:
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.stderr.read()
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {megabytes:.0f} MB"


def through_proxy(requests: Iterable[str], *args: object) -> str:
    process, url = start_proxy(*args)
    expected = response()
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
        for body in requests:
            assert client.post(PATH, content=body).text == expected
    process.terminate()
    return cost(process)


def write_cassette(file: Path, size: int) -> None:
    answer = {"status": {"code": 200}, "body": {"string": response()}}
    interaction = {"request": {"method": "POST", "uri": PATH, "body": request(0)}}
    text = yaml.safe_dump([interaction | {"response": answer}])
    with file.open("w") as cassette:
        cassette.write("interactions:\n")
        cassette.writelines(text.replace('"0 rupees', f'"{n} rupees') for n in range(size))


def row(folder: Path, size: int) -> list[str]:
    cassette, fixture, backwards = folder / "cassette.yaml", folder / "imported", range(size)[::-1]
    write_cassette(cassette, size)
    command = [*COMMAND, "import", cassette, fixture]
    costs = [cost(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))]
    upstream, url = start_proxy("--replay", fixture)
    try:
        recording = "--record", folder / "recorded", "--host", url
        costs.append(through_proxy(map(request, range(size)), *recording))
    finally:
        upstream.terminate()
    costs.append(through_proxy(map(request, backwards), "--replay", fixture))
    costs.append(through_proxy((request(n, "fresh") for n in backwards), "--replay", fixture))
    return [f"{size:,}", *costs]


def main() -> None:
    rows = []
    for size in map(int, sys.argv[1:] or SIZES):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row(Path(folder), size))
    print_table(["Exchanges", "Import", "Record", "Replay, reversed", "With new call ids"], rows)


if __name__ == "__main__":
    main()
