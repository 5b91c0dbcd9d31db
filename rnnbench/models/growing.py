"""The growing memory proposed at the end of section 3.1.2 of Solberg's "Extensions to Recurrent Neural Network"."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.cell import as_model
from rnnbench.data.task import within
from rnnbench.model import Model, Output, Steps, tensors_in
from rnnbench.models.controlled import ControlledOptions
from rnnbench.models.growing_memory import Controls, Memory, access, straight_through

MAX_PLOTTED_STEPS = 2048
"""The maximum length at which `show` plots every slot against every step."""


class Growing(Model):
    """A memory with no slot count: learned gates allocate and free slots, and an index finds those that match.

    At each step the controller outputs a unit query q, a value v and three gates that are 0 or 1.
    1. Read the mean value of the slots whose key k has <q, k> > threshold, or zeros if there is none.
    2. If `free` is on, release those slots.
    3. If `allocate` is on, put v in a new slot. Its key is q or, if `shift` is on, the q of the step before.

    Training samples the gates, with straight-through gradients, and penalizes the slots in use.
    """

    class Options(ControlledOptions):
        key: PositiveInt = 64
        """The width of queries and keys."""
        width: PositiveInt = 16
        """The width of values."""
        threshold: float = Field(default=0.9, gt=0, lt=1)
        """The cosine above which a key matches a query. The index misses more of the matches that lie far below 1."""
        slot_cost: NonNegativeFloat = 0.5
        """The loss weight of the final number of slots in use, as a fraction of the steps."""
        mismatch_cost: NonNegativeFloat = 1.0
        """The weight of 1 − cosine between a query and the keys that it finds. Near 1, the index misses none."""
        costs_from: float = Field(default=0.4, ge=0, le=1)
        """The fraction of training after which both costs apply. If too low, they suppress the memory early."""
        search: Literal["indexed", "exhaustive"] = "indexed"
        """`exhaustive` compares each query with every key. No weight depends on this."""

    # Validation does not see the costs, so it would often keep weights from before they had pruned the slots.
    recipe = {"lr": 1e-2, "steps": 1500, "schedule": "cosine", "early_stop": False, "validate": {"every": 1500}}
    exact_gradients = False

    def __init__(self, inputs: int, options: Options) -> None:
        cell = options.controller.build(inputs, hidden=options.hidden)
        controller = as_model(cell)
        super().__init__(outputs=controller.outputs + options.width)
        self.controller, self.options = controller, options
        # A controller without state knows only the input. Queries that pass through it lose dimensions, and collide.
        self.has_context = bool(tensors_in(cell.initial_state(1, 1, torch.Generator())))
        self.query = nn.Linear(inputs + (cell.outputs if self.has_context else 0), options.key, bias=False)
        self.value = nn.Linear(controller.outputs, options.width)
        self.gates = nn.Linear(controller.outputs, 3)
        with torch.no_grad():
            # Equal inputs match from the start, and no direction of the input is favoured.
            self.query.weight.zero_()[:, :inputs] = nn.init.orthogonal_(torch.empty(options.key, inputs))
            self.gates.bias.copy_(torch.tensor([2.0, -2.0, 0.0]))  # allocate, free, shift

    def compute_controls(self, steps: Steps, hidden: Tensor, last_query: Tensor) -> Controls:
        source = torch.cat([steps.x, hidden], dim=-1) if self.has_context else steps.x
        query = F.normalize(self.query(source), dim=-1)
        logits = self.gates(hidden)
        if self.training:
            logits = logits + torch.rand(logits.shape, generator=steps.generator).logit(1e-6).to(logits)
        # Softsign has a sigmoid's slope at 0 but a long tail, so that the costs can still turn a gate that has settled.
        gates = straight_through((logits > 0).to(logits), F.softsign(logits / 2) / 2)
        allocate, free, shift = (gates * within(steps.lengths, gates.shape[1]).unsqueeze(2)).unbind(2)
        key = query.lerp(torch.cat([last_query, query[:, :-1]], dim=1), shift.unsqueeze(2))
        return Controls(query, key, self.value(hidden).tanh(), allocate, free)

    def resumes(self, lengths: Sequence[int]) -> bool:
        return self.controller.resumes(lengths)

    def forward(self, steps: Steps) -> Output:
        memory, controller_state = self.memory_for(steps)
        controller = self.controller(steps._replace(carried=controller_state))
        controls = self.compute_controls(steps, controller.features, memory.last_query)
        accessed = memory.run(controls)
        if steps.window:
            steps.window.states[self] = memory

        losses = {}
        if self.training and steps.progress >= self.options.costs_from:
            losses["slots"] = self.options.slot_cost * steps.mean(accessed.kept)
            losses["mismatch"] = self.options.mismatch_cost * steps.mean(accessed.mismatch)
        slots = memory.stack_slots(steps.x.shape[1]) if steps.wants_contents else memory.build_peak_state()
        return Output.of(
            [controller],
            torch.cat([controller.features, accessed.read], dim=-1),
            (controller.state, memory.last_query, slots),
            carry=lambda: [*memory.to_tensors(), *controller.carry()],
            diagnostics={"slots_in_use": accessed.used[:, -1].mean()},
            auxiliary_losses=losses,
        )

    def memory_for(self, steps: Steps) -> tuple[Memory, list[Tensor] | None]:
        """Return the memory after the window before `steps`, or an empty one, and the controller's carried state."""
        if steps.window and self in steps.window.states:
            return steps.window.states[self], None
        options = self.options
        memory = Memory(steps.x, options.key, options.width, options.threshold, options.search == "indexed")
        return memory, memory.load(steps.carried) if steps.carried else None

    def traces(self, steps: Steps) -> dict[str, Tensor]:
        """Return the traces that `show` plots for `steps`. A slot is indexed by the step that allocated it."""
        memory, _ = self.memory_for(steps)
        controls = self.compute_controls(steps, self.controller(steps).features, memory.last_query)
        accessed = memory.run(controls)
        did_read = accessed.matches.clamp(max=1)
        events = torch.stack([did_read * controls.free, did_read, controls.allocate], dim=2)
        traces = {"slots in use": accessed.used, "what each step did, by freed/read/allocated": events}
        if steps.x.shape[1] <= MAX_PLOTTED_STEPS:
            matches = access(controls, self.options.threshold).found
            traces["slots read, by step that allocated it"] = matches
            traces["slots freed, by step that allocated it"] = matches * controls.free.unsqueeze(2)
        return traces
