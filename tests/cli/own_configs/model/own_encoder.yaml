_target_: lightning_ddpx.meds.MEDSContrastiveModule
encoder:
  _target_: own_parts.CodeBag
  width: 8
