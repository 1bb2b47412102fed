import pytest


@pytest.fixture(params=["ram", "disk", "redis"])
def one_tier(request, tmp_path):
    """Gives the arguments of a store that has only this tier, with this cap."""
    if request.param == "redis":
        url = request.getfixturevalue("server").url
        return lambda cap="1GiB": {"redis": url, "redis_bytes": cap}
    return lambda cap="1GiB": {"ram": cap} if request.param == "ram" else {"disk": tmp_path / "kv", "disk_bytes": cap}
