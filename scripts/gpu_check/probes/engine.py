"""vLLM alone, with weights that it makes up itself. The one argument is `LLM`'s arguments, as JSON."""

import json
import os
import sys

from . import report


def report_engine(llm):
    """These names hold from vLLM 0.7 to 0.35, if the engine runs in this process."""
    cache = llm.llm_engine.vllm_config.cache_config
    report(kv_tokens=cache.num_gpu_blocks * cache.block_size)
    report(engine_weights_bytes=int(llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0]))


def main(arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(**arguments, load_format="dummy")
    report_engine(llm)
    prompt_tokens = arguments["max_model_len"] // 4
    # Each starts differently, or the prefix cache would spare all but the first its work.
    prompts = [{"prompt_token_ids": [row] * prompt_tokens} for row in range(arguments["max_num_seqs"])]
    llm.generate(prompts, SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False), use_tqdm=False)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
