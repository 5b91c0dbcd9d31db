"""The bag-of-words encoder of Hill et al. (2016)."""

from pydantic import PositiveInt
from torch import nn

from rnnbench import options
from rnnbench.data.task import within
from rnnbench.model import Model, Output, Steps


class Bag(Model):
    """A bag of words: the mean of the input vectors, as a baseline that ignores order."""

    class Options(options.Options):
        hidden: PositiveInt = 64
        """The width of the mean vector."""

    one_vector = True

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(outputs=options.hidden)
        self.project = nn.Linear(inputs, options.hidden)

    def forward(self, steps: Steps) -> Output:
        time = steps.x.shape[1]
        mean = self.project((steps.x * within(steps.given, time).unsqueeze(-1)).sum(1) / steps.given.unsqueeze(1))
        return Output(mean.unsqueeze(1).expand(-1, time, -1), mean, serial_steps=1)
