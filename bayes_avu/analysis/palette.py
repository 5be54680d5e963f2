from bayes_avu.analysis.plots import line_styles

__all__ = ["line_styles"]
