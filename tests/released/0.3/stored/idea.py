from torch import nn


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x.relu()


def edit(model):
    model.trf_blocks[0].ff.layers[1] = Doubled()
