"""Adapters by their hub ids, through the real client and a small hub on this host."""

import json
import os
import subprocess
import sys
import threading

from tests.adapters.folders import cases, write_adapter, write_base
from tests.checkpoint.test_hub import COMMIT, Hub

REPLY = cases()["default"]["replies"][1]
PROGRAM = f"""
import sys
from cleave import LLM, CleaveError, LoRARequest, SamplingParams

def show(model, path=None):
    try:
        with LLM(model, cache_dir=sys.argv[1], download_dir=sys.argv[2], threads=1) as llm:
            greedy, lora = SamplingParams(temperature=0, max_tokens=12), path and LoRARequest("a", 1, path)
            print(llm.generate({REPLY["prompt"]}, greedy, lora_request=lora)[0].outputs[0].token_ids)
    except CleaveError as error:
        print(error)

show("some/adapter")
show("some/base", "some/adapter@{COMMIT}")
show("some/both")
show("some/base", "some/typo")
show("some/base", "some/base")
"""


def test_an_adapter_and_its_base_come_from_the_hub_and_then_from_its_cache(tmp_path, cache_dir):
    write_base("default", tmp_path / "some/base")
    write_adapter("default", write_base("default", tmp_path / "some/both"))
    adapter = write_adapter("default", tmp_path / "some/adapter", base_model_name_or_path="some/base")
    (adapter / "optimizer.pt").write_text("unwanted")
    hub = Hub(tmp_path)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    environment |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run():
        command = [sys.executable, "-c", PROGRAM, cache_dir, tmp_path / "downloads"]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    try:
        *replies, typo, no_adapter = run()
    finally:
        hub.stop()
    assert list(map(json.loads, replies)) == [REPLY["tokens"]] * 3 and "optimizer.pt" not in hub.fetched()
    assert "Unknown model 'some/typo'" in typo and "has no adapter_config.json" in no_adapter
    assert run()[:3] == replies
