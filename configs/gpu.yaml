# Fast training on a GPU, over any recipe: bf16, TF32, the data in the GPU's memory, and a compiled
# step that is replayed as a CUDA graph. It says what it has to leave off, as on a CPU.
trainer:
  plugins:
    - class_path: lightning_atlas.gpu.FastPath
      init_args:
        memory_share: 0.5 # Data that does not fit in this share of the free memory is streamed.
