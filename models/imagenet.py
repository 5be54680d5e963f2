"""torchvision's ResNets, for any number of channels and with optional dropout."""

import torchvision
from torch import nn

from bayes_avu.models.builders import Architecture


def imagenet_resnet(architecture: Architecture) -> nn.Module:
    net = torchvision.models.get_model(architecture.name, num_classes=architecture.num_classes)
    if architecture.in_channels != 3:
        net.conv1 = nn.Conv2d(architecture.in_channels, 64, 7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
    if architecture.dropout:
        for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
            stage.append(nn.Dropout2d(architecture.dropout))
    return net
