# One recipe, from pixels, on every classic-control task and one MuJoCo task.
# The last needs: pip install 'lightning-atlas[mujoco]'
recipes: [trajectories.yaml]
seeds: [0]
overrides:
  data.env: [
    Pendulum-v1, CartPole-v1, Acrobot-v1, MountainCar-v0, MountainCarContinuous-v0, Reacher-v5
  ]
