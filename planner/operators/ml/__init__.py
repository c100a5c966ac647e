"""The operators of `ai.onnx.ml`, in which scikit-learn, XGBoost and LightGBM models are written."""

from planner.operators.ml import encoders, features, linear, svm, trees

__all__ = ["encoders", "features", "linear", "svm", "trees"]
