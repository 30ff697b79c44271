# Needs the robosuite extra.
include: large
module: Dreamer
env_steps: 500_000
data:
  task: robosuite_door
