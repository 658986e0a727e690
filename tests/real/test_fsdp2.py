"""FSDP2, named by one key of the recipe."""

# The reward is the one piece of the user's code that TRL's script runs, so it reports what kind of run it is in.
REWARDS = """
    from accelerate.state import AcceleratorState

    import rewards

    def letter_share(completions, **columns):
        state = AcceleratorState()
        print(f"FSDP{state.fsdp_plugin.fsdp_version} rank {state.process_index} of {state.num_processes}")
        return rewards.letter_share(completions)
"""


def test_two_ranks_train_in_mixed_precision_and_save_a_whole_model(workspace):
    workspace.write("reporting.py", REWARDS)
    workspace.write_recipe(bf16=True, reward_funcs=["reporting.letter_share"], launch={"strategy": "fsdp2"})

    run = workspace.launch("recipe.yaml").check()

    assert "FSDP2 rank 0 of 2" in run.output
    assert "FSDP2 rank 1 of 2" in run.output
    assert [step["grad_norm"] > 0 for step in run.steps] == [True, True]
    assert workspace.weight_change() > 1e-3
