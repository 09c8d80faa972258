"""Compare what a program does today with what a release stored."""


def requests_in(folder):
    return [file.read_bytes() for file in sorted(folder.glob("*.request.json"))]


def assert_contains(today, pinned, path="$"):
    """Objects may have gained keys. Nothing else may differ."""
    if isinstance(pinned, dict):
        assert isinstance(today, dict), path
        for key, value in pinned.items():
            assert key in today, f"{path}.{key} is gone"
            assert_contains(today[key], value, f"{path}.{key}")
    elif isinstance(pinned, list):
        assert isinstance(today, list), path
        assert len(today) == len(pinned), path
        for at, value in enumerate(pinned):
            assert_contains(today[at], value, f"{path}[{at}]")
    else:
        assert today == pinned, path
        assert isinstance(today, bool) == isinstance(pinned, bool), path
