"""The networks of the SRDW paper's section 5.1. Each takes pixels from 0 to 1, but for ResNet-50."""

from torch import nn

from srdw_fast.extras import require

RESNET50 = "resnet50.a1_in1k"


def lenet5() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def skd_student() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    )


def dann_classifier() -> nn.Module:
    """DANN's extractor and label head."""
    return nn.Sequential(
        *(nn.Conv2d(1, 64, 5), nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(64, 50, 5), nn.BatchNorm2d(50), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(800, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(100, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Linear(100, 10)),
    )


def alexnet() -> nn.Module:
    """AlexNet's five convolutions at 32 pixels, with batch norm and 1,024 hidden units so that it trains on a CPU."""

    def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *(*convolution(3, 64, stride=2), nn.MaxPool2d(2), *convolution(64, 192), nn.MaxPool2d(2)),
        *(*convolution(192, 384), *convolution(384, 256), *convolution(256, 256), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Dropout(0.3), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 9)),
    )


def resnet50(classes: int = 7) -> nn.Module:
    """Pretrained on ImageNet, with a new head unless it keeps all 1,000 classes."""
    return require("timm", "ResNet-50").create_model(RESNET50, pretrained=True, num_classes=classes)
