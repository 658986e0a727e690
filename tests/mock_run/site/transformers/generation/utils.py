import time


class GenerationMixin:
    def generate(self, goes_on):
        while goes_on():
            time.sleep(0.1)
            self._update_model_kwargs_for_generation()

    def _update_model_kwargs_for_generation(self):
        pass
