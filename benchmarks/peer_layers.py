"""Complete third-party layers that run on a CPU, at the sizes of a built-in cell. `make peers` installs them.

Each keeps its constructor's initial weights. Parameters that a constructor leaves empty get its package's initialiser.
"""

import torch
from torch import nn

import rnnbench
from rnnbench.parts import MODELS


class Adapter(nn.Module):
    """Gives `layer` the signature (batch, time, hidden) -> (batch, time, hidden), through `call(layer, x)`."""

    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def build_mingru(cell, chunk):
    from minGRU_pytorch import minGRU

    return Adapter(minGRU(cell.outputs))


def build_mamba(cell, chunk):
    from mambapy.mamba import MambaBlock, MambaConfig

    expand = cell.value_width // cell.outputs
    return Adapter(MambaBlock(MambaConfig(cell.outputs, n_layers=1, d_state=cell.key_width, expand_factor=expand)))


def build_mamba2(cell, chunk):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    sizes = {"num_heads": cell.heads, "head_dim": cell.value_width, "state_size": cell.key_width}
    return Adapter(Mamba2Mixer(Mamba2Config(hidden_size=cell.outputs, **sizes, n_groups=1, chunk_size=chunk), 0))


def build_gated_deltanet(cell, chunk):
    from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridConfig, OlmoHybridGatedDeltaNet

    config = OlmoHybridConfig(
        hidden_size=cell.outputs,
        num_attention_heads=cell.heads,
        linear_num_key_heads=cell.heads,
        linear_num_value_heads=cell.heads,
        linear_key_head_dim=cell.key_width,
        linear_value_head_dim=cell.value_width,
        linear_allow_neg_eigval=cell.max_beta == 2,
    )
    return Adapter(OlmoHybridGatedDeltaNet(config, 0), lambda layer, x: layer(x, chunk_size=chunk))


def build_kda(cell, chunk):
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi

    sizes = {"linear_num_heads": cell.heads, "linear_head_dim": cell.key_width, "num_attention_heads": cell.heads}
    config = kimi.KimiLinearConfig(hidden_size=cell.outputs, **sizes, rms_norm_eps=1e-5)
    layer = kimi.KimiLinearDeltaAttention(config, 0)
    kimi.KimiLinearPreTrainedModel(config)._init_weights(layer.forget_gate)
    return Adapter(layer, lambda layer, x: layer(x, chunk_size=chunk))


def build_rglru(cell, chunk):
    """Positions start at 1, since at position 0 this layer omits the paper's factor √(1 - a²)."""
    from transformers.models.recurrent_gemma import modeling_recurrent_gemma as gemma

    config = gemma.RecurrentGemmaConfig(hidden_size=cell.outputs, num_attention_heads=cell.heads)
    layer = gemma.RecurrentGemmaRecurrentBlock(config, 0)
    gemma.RecurrentGemmaPreTrainedModel(config)._init_weights(layer.rg_lru)
    return Adapter(layer, lambda layer, x: layer(x, torch.ones(x.shape[:2]), None, use_cache=False)[0])


def build_mlstm(cell, chunk):
    from xlstm.xlstm_large.model import mLSTMBackendConfig, mLSTMLayer, mLSTMLayerConfig

    kernels = ("chunkwise--native_autograd", "native_sequence__native", "native")
    backend = mLSTMBackendConfig(*kernels, chunk_size=chunk, return_last_states=True)
    options = {"qk_dim_factor": 1, "gate_soft_cap": None, "norm_eps": 1e-5, "weight_mode": "fused"}
    layer = mLSTMLayer(mLSTMLayerConfig(cell.outputs, cell.heads, mlstm_backend=backend, **options))
    return Adapter(
        layer, lambda layer, x: layer(nn.functional.pad(x, (0, 0, 0, -x.shape[1] % chunk)))[0][:, : x.shape[1]]
    )


def build_slstm(cell, chunk):
    from xlstm.blocks.slstm.layer import sLSTMLayer, sLSTMLayerConfig

    config = sLSTMLayerConfig(embedding_dim=cell.outputs, num_heads=cell.heads, backend="vanilla", dtype="float32")
    layer = sLSTMLayer(config)
    layer.reset_parameters()
    return Adapter(layer)


BUILDERS = {
    "mingru": build_mingru,
    "mamba": build_mamba,
    "mamba2": build_mamba2,
    "gated_deltanet": build_gated_deltanet,
    "kda": build_kda,
    "rglru": build_rglru,
    "mlstm": build_mlstm,
    "slstm": build_slstm,
}


class PeerLayer(rnnbench.Model):
    """The third-party counterpart of a built-in mixer, as a plug-in."""

    class Options(rnnbench.Options):
        hidden: int = 64
        counterpart: str = "mamba2"

    def __init__(self, inputs, options):
        super().__init__(options.hidden)
        cell = MODELS.read_part({"name": options.counterpart, "hidden": options.hidden}).build(inputs)
        self.layer = BUILDERS[options.counterpart](cell, chunk=8)

    def forward(self, steps):
        return rnnbench.Output(self.layer(steps.x))
