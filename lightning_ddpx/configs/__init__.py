"""The `strategy` and `loss` groups, for a Hydra app that puts `pkg://lightning_ddpx.configs` on its search path.

In a checkout they are links to the command line's groups, and a wheel holds copies. This is no Hydra plugin, since one
would add its groups to every app in the environment.
"""
