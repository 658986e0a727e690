import pytest

from tests.text_builders import enter_project


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # a request for every load
    return enter_project(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import hf_hub_download

    names = ("config.json", "generation_config.json", "special_tokens_map.json", "tokenizer_config.json")
    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in (*names, "tokenizer.json")]
    return paths[0].rpartition("/")[0]
