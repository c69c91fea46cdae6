# @package _global_
logger: false
