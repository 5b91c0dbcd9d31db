"""Recursive networks: section 4 of Solberg's "Extensions to Recurrent Neural Network"."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from rnnbench import options
from rnnbench.data.task import within
from rnnbench.data.trees import Tree, fixed_tree, random_tree
from rnnbench.model import Model, Output, Steps
from rnnbench.models.beam import BeamSearch
from rnnbench.models.composites import COMPOSITES
from rnnbench.models.fold import fold, fold_nodes
from rnnbench.models.parser import Parser


class Recursive(Model):
    """A recursive net: one composite function merges two nodes into one, up a tree over the input.

    A balanced tree takes log n sequential steps, where a recurrent net takes n.
    """

    class Options(options.Options):
        hidden: PositiveInt = 16
        """The width of each node."""
        tree: Literal["balanced", "left", "right", "random", "given", "learned", "beam"] = "balanced"
        """The order of the merges. `given` is the task's parse, `learned` a REINFORCE policy's, `beam` a search's."""
        composite: Literal["mlp", "gated", "tree_lstm"] = "mlp"
        """The function that merges two nodes."""
        parser: PositiveInt = 32
        """For learned trees: the width of the policy's nodes. For `beam`: how many features the scorer reads."""
        samples: int = Field(default=4, ge=2)
        """For learned trees: how many are sampled for each training example."""
        entropy: NonNegativeFloat = 0.06
        """For learned trees: the weight of the entropy bonus. It decays to a tenth over training."""
        beams: int = Field(default=5, ge=2, le=1000)
        """For `beam`: how many partial trees are kept. Their competition trains the scorer, so one is too few."""

    one_vector = True

    def __init__(self, inputs: int, options: Options) -> None:
        composite = COMPOSITES[options.composite](options.hidden)
        super().__init__(outputs=composite.width)
        self.options = options
        self.needs_trees = self.gives_nodes = options.tree == "given"
        self.leaf, self.composite = nn.Linear(inputs, composite.width), composite
        self.parser = None
        if options.tree == "learned":
            self.parser, self.samples = Parser(inputs, options.parser), options.samples
        self.search = BeamSearch(composite.width, options.parser, options.beams) if options.tree == "beam" else None

    def forward(self, steps: Steps) -> Output:
        time, shape, counts = steps.x.shape[1], self.options.tree, steps.given.tolist()
        leaves = self.leaf(steps.x[within(steps.given, time)])  # all examples concatenated, without padding
        if self.search:
            root, trees = self.search(leaves, counts, self.composite, steps.generator)
            state = _build_stack_state(root, max(counts))
            output = Output(root.unsqueeze(1).expand(-1, time, -1), state, serial_steps=max(counts) - 1, trees=trees)
            if not steps.wants_nodes:
                return output
            return output._replace(nodes=fold_nodes(self.search.norm(leaves), trees, self.composite)[1])
        log_prob = bonus = None
        if self.parser:
            trees, log_prob, entropy = self.parser(steps.x, steps.given, steps.generator)
            bonus = self.options.entropy * 0.1**steps.progress * entropy.mean()
        elif shape == "given":
            trees = steps.trees
        else:
            trees = [random_tree(n, steps.generator) if shape == "random" else fixed_tree(shape, n) for n in counts]
        if steps.wants_nodes:
            root, nodes = fold_nodes(leaves, trees, self.composite)
        else:
            root, nodes = fold(leaves, trees, self.composite), None
        serial = max(int(tree.heights[-1]) for tree in trees) + (max(counts) - 1 if self.parser else 0)
        features = root.unsqueeze(1).expand(-1, time, -1)
        state = _build_stack_state(root, max(counts) if self.parser else max(map(_compute_stack_depth, set(trees))))
        return Output(features, state, log_prob=log_prob, bonus=bonus, serial_steps=serial, trees=trees, nodes=nodes)


def _compute_stack_depth(tree: Tree) -> int:
    """Return the maximum number of subtrees that a left-to-right shift-reduce pass holds between two leaves."""
    right_depths = [0] * (len(tree.children) + 1)  # per node, the most right branches on a path down to a leaf
    for left, right in tree.children.tolist():
        right_depths.append(max(right_depths[left], 1 + right_depths[right]))
    return max(1, right_depths[-1])


def _build_stack_state(root: Tensor, depth: int) -> Tensor:
    """Return a (batch, depth, width) view with the size of the shift-reduce stack, for `Output.state`.

    `fold` merges by height and never builds that stack, so only the view's size is meaningful. A parser or a beam
    search reads the whole input before its first merge, so its `depth` is the number of leaves.
    """
    return root.unsqueeze(1).expand(-1, depth, -1)
