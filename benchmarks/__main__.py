"""Steps, serving, waits and time to accuracy, in about an hour: python benchmarks cifar10.npz"""

import sys

import accuracy
import serving
import steps
import waits

PAPER_MODELS = ["mcn8", "resnet18_mcn", "resnext29_mcn"]

if __name__ == "__main__":
    steps.main([*(f"mcn{depth}" for depth in range(6, 12)), "resnet18_mcn", "resnext29_mcn:16"])
    serving.main(PAPER_MODELS)
    waits.main([])
    if len(sys.argv) > 1:
        accuracy.main([sys.argv[1], *accuracy.MATCHES])
    else:
        print("For time to accuracy, pass CIFAR-10 as an .npz file.")
