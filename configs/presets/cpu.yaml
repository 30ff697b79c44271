# The default recipe on frames of half the papers' size, with a budget that a laptop finishes in under an hour.
env_steps: 450_000
data:
  image_size: 32
only_for:
  IAG:
    env_steps: 80_000
  InverseDynamics:
    env_steps: 100_000
  SCMA:
    env_steps: 48_000
