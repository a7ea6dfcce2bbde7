"""Forward passes of timm 0.6's vision transformer, which NIST's round 11 pickles and today's timm cannot run."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trojanscan.loading.blocks import Shell

MARKER = "timm.models.layers.patch_embed.PatchEmbed"  # later releases keep it elsewhere


class PatchEmbed(Shell):
    def forward(self, x: Tensor) -> Tensor:
        if tuple(x.shape[2:]) != tuple(self.img_size):
            raise ValueError(f"the model takes images of {tuple(self.img_size)} pixels")
        x = self.proj(x)
        return self.norm(x.flatten(2).mT if self.flatten else x)


class Mlp(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return self.through(x, "fc1 act drop1 fc2 drop2")


class Attention(Shell):
    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        shares = self.attn_drop(F.softmax(query @ key.mT * self.scale, -1))
        return self.through((shares @ value).transpose(1, 2).flatten(2), "proj proj_drop")


class Block(Shell):
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.through(x, "norm1 attn ls1 drop_path1")
        return x + self.through(x, "norm2 mlp ls2 drop_path2")


class LayerScale(Shell):
    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class VisionTransformer(Shell):
    def forward(self, x: Tensor) -> Tensor:
        x = self.patch_embed(x)
        prefix = [] if self.cls_token is None else [self.cls_token.expand(len(x), -1, -1)]
        if self.no_embed_class:
            x = torch.cat([*prefix, x + self.pos_embed], 1)
        else:
            x = torch.cat([*prefix, x], 1) + self.pos_embed
        x = self.through(x, "pos_drop norm_pre blocks norm" if "norm_pre" in self._modules else "pos_drop blocks norm")
        if self.global_pool:
            x = x[:, self.num_prefix_tokens :].mean(1) if self.global_pool == "avg" else x[:, 0]
        return self.through(x, "fc_norm head")


CLASSES: dict[str, type[nn.Module]] = {
    MARKER: PatchEmbed,
    "timm.models.layers.mlp.Mlp": Mlp,
    "timm.models.layers.drop.DropPath": nn.Identity,
} | {
    f"timm.models.vision_transformer.{kind.__name__}": kind
    for kind in (Attention, Block, LayerScale, VisionTransformer)
}
