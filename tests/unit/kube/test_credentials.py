import json

import pytest

from numapin.errors import InputError
from numapin.kube.credentials import default_namespace, load_api


@pytest.fixture
def kubeconfig(tmp_path):
    config = {
        "current-context": "first",
        "clusters": [{"name": f"c{port}", "cluster": {"server": f"http://127.0.0.1:{port}"}} for port in (1, 2)],
        "users": [{"name": "user", "user": {"token": "secret"}}],
        "contexts": [
            {"name": "first", "context": {"cluster": "c1", "user": "user"}},
            {"name": "second", "context": {"cluster": "c2", "user": "user", "namespace": "team"}},
        ],
    }
    path = tmp_path / "kubeconfig"
    path.write_text(json.dumps(config))
    return path


def test_the_context_chooses_the_server_and_the_namespace(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    assert load_api(None, None).configuration.host == "http://127.0.0.1:1"
    assert load_api(None, "second").configuration.host == "http://127.0.0.1:2"
    assert (default_namespace(None, None), default_namespace(None, "second")) == ("default", "team")


@pytest.mark.parametrize("content", [None, "", "token: secret: [", "[1]", "{}"])
def test_an_unusable_file_is_named_and_not_quoted(tmp_path, content):
    path = tmp_path / "kubeconfig"
    if content is not None:
        path.write_text(content)
    with pytest.raises(InputError, match=f"cannot find a cluster in {path}: .*--kubeconfig") as failure:
        load_api(path, None)
    assert "secret" not in str(failure.value)


def test_an_unknown_context_is_named(kubeconfig):
    with pytest.raises(InputError, match="third"):
        load_api(kubeconfig, "third")
