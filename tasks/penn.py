"""Trees in Penn's bracket form, as treebanks and parsers write them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rnnbench.data.trees import from_brackets, spans

from .labelled import Example

# Only ASCII spaces separate words: the Stanford treebank has words with a no-break space in them.
TOKEN = re.compile(r"[()]|[^ \t\r\n()]+")
COMMENT = re.compile(r"\s*(\*x\*|#|;;|%%|<.*>$)")
"""Matches lines between trees: Penn treebank copyright lines, comments, and Chinese treebank SGML tags."""
WRAPPERS = {"ROOT", "TOP", "VROOT"}
TRACE = "-NONE-"
EMPTY_ELEMENT = r"\*(?:T|ICH|pro|PRO|con|exp|EXP|arb|CL|RNR|OP)\*(?:-\d+)?"
ANNOTATION = re.compile(rf"\(\s*(?:(?:ID|CODE)\s|[A-Z][^\s()]*\s+{EMPTY_ELEMENT}\s*\))")
"""Matches in every text that `strip_annotations` changes."""


@dataclass
class Node:
    label: str = ""
    children: "list[Node | str]" = field(default_factory=list)
    first_word: int = 0

    def is_phrase(self) -> bool:
        return any(isinstance(child, Node) for child in self.children)


def tree_texts(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yield (first line number, text) for each tree in the numbered `lines`. Trees may span or share lines."""
    tokens: list[str] = []
    depth = start = 0
    for number, line in lines:
        if not tokens and COMMENT.match(line):
            continue
        for token in TOKEN.findall(line):
            # A tree is held back until the next begins, so that what trails it is reported with it.
            if tokens and token == "(" and depth <= 0:
                yield start, " ".join(tokens)
                tokens, depth = [], 0
            start = start if tokens else number
            tokens.append(token)
            depth += (token == "(") - (token == ")")
        if tokens and depth <= 0:
            yield start, " ".join(tokens)
            tokens, depth = [], 0
    if tokens:
        yield start, " ".join(tokens)


def strip_annotations(text: str) -> str:
    """Mark the annotations of the Penn historical corpora as traces, which `read_tree` drops.

    Those corpora put empty elements directly under a phrase, and an `ID` node beside the sentence. Other treebanks
    have `0` and `*` as words, so only a tree with an `ID` loses them. Returns "" for a tree that is only a comment.
    """
    if not ANNOTATION.search(text):
        return text
    text = " ".join(TOKEN.findall(text))
    if re.fullmatch(r"\( (\( CODE [^()]+\) )+(\( ID [^ ()]+ \) )?\)", text):
        return ""
    empty_element = EMPTY_ELEMENT
    if text.startswith("( (") and re.search(r"\) \( ID [^ ()]+ \)|^\( \( ID [^ ()]+ \) \(", text):
        text = re.sub(r"\( (ID|CODE|METADATA) ", f"( {TRACE} ", text)
        empty_element = r"(?:0|\*(?:-\d+)?|\*[^ ()]+\*(?:-\w+)?)"
    return re.sub(rf"\( (?!NUM|CD )[A-Z][^ ()]* (?={empty_element} \))", f"( {TRACE} ", text)


def read_tree(text: str, normalize: bool = True, with_nodes: bool = False) -> Example:
    """Parse `text` into its words, root label and binarized tree. Raises ValueError unless it is one tree.

    A bracket labels the node that spans its words; of several brackets with one span, the outermost is used. Bare words
    and nodes added by binarization have no label.
    """
    tokens = TOKEN.findall(text)
    if tokens[:1] != ["("]:
        raise ValueError(f"expected '(' at the start of a tree, got {text[:40]!r}")
    top = Node()
    open_nodes = [top]
    output_tokens: list[str] = []  # the words and brackets
    starts: list[int] = []  # where in `output_tokens` each open node begins
    words = 0
    labels: dict[tuple[int, int], str] = {}  # by the start and stop of the bracket's words
    for previous, token in zip(["", *tokens], tokens, strict=False):
        if token == "(":
            open_nodes.append(Node(first_word=words))
            starts.append(len(output_tokens))
            output_tokens.append(token)
        elif token == ")":
            if not starts:
                raise ValueError("unbalanced parentheses: unmatched ')'")
            node, start = open_nodes.pop(), starts.pop()
            if not node.children:
                raise ValueError(f"the node '({node.label or ''})' is empty; expected at least one child")
            open_nodes[-1].children.append(node)
            output_tokens.append(token)
            if normalize and (node.label == TRACE or len(output_tokens) == start + 2):
                del output_tokens[start:]
                words = node.first_word
                while labels and next(reversed(labels))[0] >= words:  # those of brackets inside the trace
                    labels.popitem()
            elif node.label and not (normalize and node.label in WRAPPERS):
                labels[node.first_word, words] = node.label
        elif previous == "(":
            open_nodes[-1].label = token
        else:
            open_nodes[-1].children.append(token)
            output_tokens.append(token)
            words += 1
    if starts:
        raise ValueError(f"unbalanced parentheses: expected {len(starts)} more ')'")
    if len(top.children) > 1 or not isinstance(root := top.children[0], Node):
        raise ValueError(f"expected one parenthesized tree, found {len(top.children)} top-level items")
    if not output_tokens:
        raise ValueError("the tree contains only traces (empty elements); expected at least one word")
    if not (labelled_root := _find_labelled_root(root, normalize)).label:
        raise ValueError("the root has no label; expected one after its '(', as in '(3 (2 It) (4 works))'")
    # Only a parser's trees are wrapped. In others, a label such as NOT-HATE is kept intact.
    clean_label = _strip_function_tags if normalize and labelled_root is not root else str
    leaves, tree = from_brackets(output_tokens)
    if not with_nodes:
        return Example(leaves, clean_label(labelled_root.label), tree)
    labels[0, words] = labelled_root.label
    by_node = {number: clean_label(labels[span]) for number, span in enumerate(spans(tree)) if span in labels}
    return Example(leaves, clean_label(labelled_root.label), tree, by_node)


def _find_labelled_root(root: Node, normalize: bool) -> Node:
    """Return the first labelled node below the wrappers of `root`, skipping punctuation siblings."""
    node = root
    while not node.label or (normalize and node.label in WRAPPERS):
        inner = [child for child in node.children if isinstance(child, Node)]
        if len(node.children) > 1:
            inner = [child for child in inner if child.is_phrase() and child.label != TRACE]
        if not inner:
            break
        node = inner[0]
    return node


def _strip_function_tags(label: str) -> str:
    tagged = re.match(r"([A-Z]+)[-=]", label)  # function tags and indices, as in S-TPC-1
    return tagged[1] if tagged else label
