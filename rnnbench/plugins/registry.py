"""Every built-in model and task, by name. To add one, write its file, add its line here, and run `make refresh`."""

from importlib import import_module
from pathlib import Path
from typing import Any

MODELS = {
    "rnn": "models.rnn:RNN",
    "lstm": "models.lstm:LSTM",
    "gru": "models.gru:GRU",
    "feedforward": "models.feedforward:Feedforward",
    "ntm": "models.ntm:NTM",
    "attention": "models.attention:Attention",
    "recursive": "models.recursive:Recursive",
    "memory": "models.memory:Memory",
    "dnc": "models.dnc:DNC",
    "stack": "models.stack:Stack",
    "tape": "models.tape:Tape",
    "bidirectional": "models.bidirectional:Bidirectional",
    "encoder_decoder": "models.encoder_decoder:EncoderDecoder",
    "transformer": "models.transformer:Transformer",
    "bag": "models.bag:Bag",
    "mingru": "models.mingru:MinGRU",
    "lru": "models.lru:LRU",
    "mamba": "models.mamba:Mamba",
    "mamba2": "models.mamba2:Mamba2",
    "gla": "models.gla:GLA",
    "deltanet": "models.deltanet:DeltaNet",
    "gated_deltanet": "models.gated_deltanet:GatedDeltaNet",
    "kda": "models.kda:KDA",
    "mamba3": "models.mamba3:Mamba3",
    "titans": "models.titans:Titans",
    "mesanet": "models.mesanet:MesaNet",
    "rglru": "models.rglru:RGLRU",
    "m2rnn": "models.m2rnn:M2RNN",
    "mlstm": "models.mlstm:MLSTM",
    "slstm": "models.slstm:SLSTM",
    "rwkv7": "models.rwkv7:RWKV7",
    "growing": "models.growing:Growing",
    "self_attention": "models.self_attention:SelfAttention",
    "blocks": "models.blocks:Blocks",
}

TASKS = {
    "copy": "tasks.copy:Copy",
    "reverse": "tasks.reverse:Reverse",
    "min": "tasks.minimum:Minimum",
    "next_word": "tasks.next_word:NextWord",
    "recall": "tasks.recall:Recall",
    "lookahead": "tasks.lookahead:Lookahead",
    "repeat_copy": "tasks.copy:RepeatCopy",
    "associative_recall": "tasks.associative_recall:AssociativeRecall",
    "priority_sort": "tasks.priority_sort:PrioritySort",
    "ngrams": "tasks.ngrams:NGrams",
    "mqar": "tasks.mqar:MQAR",
    "key_value": "tasks.key_value:KeyValue",
    "overwrite": "tasks.overwrite:Overwrite",
    "copy_tokens": "tasks.copy_tokens:CopyTokens",
    "selective_copy": "tasks.selective_copy:SelectiveCopy",
    "adding": "tasks.adding:Adding",
    "induction": "tasks.induction:Induction",
    "flip_flop": "tasks.flip_flop:FlipFlop",
    "word_problem": "tasks.word_problem:WordProblem",
    "even_pairs": "tasks.regular:EvenPairs",
    "parity": "tasks.regular:Parity",
    "cycle_navigation": "tasks.regular:CycleNavigation",
    "modular_arithmetic": "tasks.regular:ModularArithmetic",
    "stack_manipulation": "tasks.stack_manipulation:StackManipulation",
    "bracket_arithmetic": "tasks.brackets:BracketArithmetic",
    "solve_equation": "tasks.brackets:SolveEquation",
    "duplicate": "tasks.strings:Duplicate",
    "missing_duplicate": "tasks.strings:MissingDuplicate",
    "odds_first": "tasks.strings:OddsFirst",
    "binary_addition": "tasks.binary:BinaryAddition",
    "binary_multiplication": "tasks.binary:BinaryMultiplication",
    "square_root": "tasks.binary:SquareRoot",
    "bucket_sort": "tasks.strings:BucketSort",
    "listops": "tasks.listops:ListOps",
    "trees": "tasks.treebank:Trees",
    "temporal_xor": "tasks.temporal_xor:TemporalXOR",
    "letters": "tasks.letters:Letters",
    "text": "tasks.text:Text",
    "sequences": "tasks.sequences:Sequences",
    "definitions": "tasks.definitions:Definitions",
    "unsegmented": "tasks.unsegmented:Unsegmented",
    "translation": "tasks.translation:Translation",
}


def load_builtin(address: str) -> Any:
    module, name = address.split(":")
    return getattr(import_module(f"rnnbench.{module}"), name)


def list_experiments() -> dict[str, Path]:
    """Return the paths of the bundled specs, by name."""
    directory = Path(import_module("rnnbench.experiments").__path__[0])
    return {path.stem: path for path in sorted(directory.glob("*.yaml"), key=lambda path: path.stem)}
