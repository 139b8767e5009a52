# SimCLR on PneumoniaMNIST's chest X-rays, with its official splits.
# Add --data.path pneumoniamnist.npz, from https://medmnist.com.
recipes: [images.yaml]
seeds: [0, 1, 2]
