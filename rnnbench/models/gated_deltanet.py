"""Yang et al. (2025), "Gated delta networks: improving Mamba2 with delta rule"."""

from rnnbench.models.deltanet import DeltaNet


class GatedDeltaNet(DeltaNet):
    """The delta rule on a state that first decays as Mamba-2's does: `deltanet` with `gated: true`.

    q, k, v = SiLU(conv(W x)), with q and k of unit length;  β = σ(W_β x),  a = exp(A softplus(W_Δ x + b))
    S' = a (I - β k kᵀ) S + β k vᵀ
    y = W_o (SiLU(W_g x) RMSNorm(S'ᵀq / √key))
    """

    class Options(DeltaNet.Options):
        gated: bool = True
        """The state decays, and the output has a gate. `false` gives `deltanet`."""

    revision = 1
    earlier_options = {}
