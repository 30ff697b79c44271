"""Plain `nn.Module`s.

Shapes: T time, B batch, H and W pixels, A action, E embedding, F feature (stoch, then deter).
"""
