"""GRPO in an environment, for recipes/data/sums. Each rollout has an instance, whose public methods are its tools."""

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config


class Quiz:
    def reset(self, answer, **columns):
        """TRL passes the row's columns, and appends the result to the prompt."""
        self.answer, self.guesses = int(answer), []
        return " Hand in your answer with the tool, and correct it until it is right."

    def guess(self, number: int) -> str:
        """Hands in an answer, and says whether it is right.

        Args:
            number: The answer.
        """
        self.guesses.append(number)
        return "right" if number == self.answer else "too low" if number < self.answer else "too high"


def solved(environments, **columns):
    """Higher for fewer guesses."""
    return [(quiz.answer in quiz.guesses) / max(1, len(quiz.guesses)) for quiz in environments]


if __name__ == "__main__":
    data, config, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
    config.model_init_kwargs = {"dtype": model.dtype}
    trainer = GRPOTrainer(
        model=model.model_name_or_path,
        args=config,
        train_dataset=load_dataset(data.dataset_name, split=data.dataset_train_split),
        peft_config=get_peft_config(model),
        reward_funcs=solved,
        environment_factory=Quiz,
    )
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
