"""Pretrained models on real text and pictures, in each precision, beside the engines that people serve them with."""
