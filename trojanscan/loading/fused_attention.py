"""TorchScript source that stands in for torch's two fused attention operators.

Tracing a transformer without gradients writes them into the file, and they have no derivative.
"""

import re

MEMBER = "code/__torch__/trojanscan_unfused.py"
SOURCE = """\
def _native_multi_head_attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor, mask: Optional[Tensor]=None,
    need_weights: bool=True, average: bool=True, mask_type: Optional[int]=None) -> Tuple[Tensor, Tensor]:
  wq, wk, wv = torch.chunk(in_weight, 3)
  bq, bk, bv = torch.chunk(in_bias, 3)
  q = torch.transpose(torch.unflatten(torch.linear(query, wq, bq), 2, [heads, -1]), 1, 2)
  k = torch.transpose(torch.unflatten(torch.linear(key, wk, bk), 2, [heads, -1]), 1, 2)
  v = torch.transpose(torch.unflatten(torch.linear(value, wv, bv), 2, [heads, -1]), 1, 2)
  scores = torch.div(torch.matmul(q, torch.transpose(k, 2, 3)), torch.sqrt(torch.size(q, 3)))
  if mask is not None:
    hidden = torch.ne(mask, 0)
    if mask_type is not None and torch.eq(mask_type, 1):
      hidden = torch.unsqueeze(torch.unsqueeze(hidden, 1), 1)
    scores = torch.masked_fill(scores, hidden, -1e30)
  shares = torch.softmax(scores, -1)
  mixed = torch.flatten(torch.transpose(torch.matmul(shares, v), 1, 2), 2)
  return torch.linear(mixed, out_weight, out_bias), torch.mean(shares, [1]) if average else shares
def _transformer_encoder_layer_fwd(x: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor,
    out_weight: Tensor, out_bias: Tensor, gelu: bool, norm_first: bool, eps: float, gain1: Tensor, shift1: Tensor,
    gain2: Tensor, shift2: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor,
    mask: Optional[Tensor]=None, mask_type: Optional[int]=None) -> Tensor:
  a = torch.layer_norm(x, [width], gain1, shift1, eps) if norm_first else x
  attended, shares = __torch__.trojanscan_unfused._native_multi_head_attention(
    a, a, a, width, heads, in_weight, in_bias, out_weight, out_bias, mask, False, False, mask_type)
  b = torch.add(x, attended)
  c = torch.layer_norm(b, [width], gain2 if norm_first else gain1, shift2 if norm_first else shift1, eps)
  d = torch.linear(c, weight1, bias1)
  e = torch.linear(torch.gelu(d) if gelu else torch.relu(d), weight2, bias2)
  return torch.add(b, e) if norm_first else torch.layer_norm(torch.add(c, e), [width], gain2, shift2, eps)
"""
_CALL = re.compile(rb"\btorch\.(_native_multi_head_attention|_transformer_encoder_layer_fwd)\(")


def unfused(code: bytes) -> bytes:
    """A file's code with its calls of the fused operators sent to SOURCE."""
    return _CALL.sub(rb"__torch__.trojanscan_unfused.\1(", code)
