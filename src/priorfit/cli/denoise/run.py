"""The computation and the summary of `priorfit denoise`."""

from dataclasses import dataclass, field

import numpy as np

import priorfit as pf
from priorfit.cli.denoise.document import FileType, NamedArray
from priorfit.cli.denoise.formats import (
    describe_losses,
    encode_document,
    get_output_type,
    read_document,
    validate_conversion,
)
from priorfit.cli.denoise.request import DenoiseRequest
from priorfit.cli.messages import (
    UsageError,
    escape_control_characters,
    print_to_stderr,
    suppress_native_stderr,
)
from priorfit.cli.streams import open_output, read_input
from priorfit.denoise.baselines import fit_background
from priorfit.denoise.inputs import Array, Rule, move_channels_first, validate_array
from priorfit.denoise.sparse import shrink_to_baseline
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.parallel import ProgressBar

# The summary reports baseline drift if the noise level about the baseline exceeds this multiple
# of the noise level between neighbouring values, which drift does not inflate.
_DRIFT_NOISE_RATIO = 1.4
# The numbers of arrays, and of channels in each, that the summary lists individually.
_MAX_LISTED_ARRAYS = 8
_MAX_LISTED_CHANNELS = 6


@dataclass
class _DenoiseResult:
    """The estimates for one array, with the diagnostics for its line of the summary."""

    estimates: Floats
    #: The noise level of each channel.
    sigmas: list[float] = field(default_factory=list)
    #: The mean baseline of each channel. This and the later fields are for nearly black arrays.
    baselines: list[float] = field(default_factory=list)
    #: Whether the residuals indicate drift that the baseline does not follow.
    has_drift: bool = False
    #: Whether any channel was estimated on both sides of its baseline.
    is_two_sided: bool = False
    has_varying_baseline: bool = False


def run_denoise(request: DenoiseRequest) -> None:
    """Read, denoise and write. Validation comes first, and no file changes until the end."""
    output_type = get_output_type(request.output)
    rule = _select_rule(request)
    with open_output(request.output) as output:
        content = read_input(request.file)
        is_parquet = content.startswith(b"PAR1")
        with suppress_native_stderr():
            document = read_document(content, request)
        del content
        output_type = output_type or document.file_type
        if output.isatty() and (is_parquet or output_type is not FileType.TABLE):
            raise UsageError("this output cannot be shown at a terminal: name a file with -o")
        validate_conversion(document, output_type, request)

        new_values, summary_lines, array_count = [], [], len(document.arrays)
        with ProgressBar() as progress:
            progress.start_stage("Denoising", array_count if array_count > 1 else None)
            for array in document.arrays:
                try:
                    result = _denoise_array(array, rule, request)
                except InputError as error:
                    if array_count == 1:
                        raise
                    raise InputError(f"{array.name}: {error}") from None
                summary_lines.append(_describe_result(array, result, request))
                new_values.append(array.restore_encoding(result.estimates, request.unrounded))
                del result
                progress.advance(1)
            progress.start_stage("Writing")
            content = encode_document(document, new_values, output_type, request)
        if output.isatty():
            content = escape_control_characters(content.decode(), keep="\t\n").encode()
        output.write(content)
    notes = [*document.notes, *describe_losses(document, output_type)]
    print_to_stderr(_describe_method(request), *_truncate_lines(summary_lines), *notes)


def _select_rule(request: DenoiseRequest, sides: int | None = None) -> Rule | None:
    """Return the rule in --rule, or None for the default. `sides` overrides --sides."""
    if request.rule is None:
        return None
    try:
        return _build_rule(request, request.rule.replace("-", "_"), sides or request.sides or 1)
    except InputError as error:
        raise UsageError(f"--rule {request.rule}: {error}") from None


def _build_rule(request: DenoiseRequest, name: str, sides: int) -> Rule:
    if request.method == "wavelet":
        sides = 2
    if request.eps is not None:
        if name == "minimax":
            return pf.minimax.sparse(request.eps, sides).rule
        return pf.minimax.tune(name, request.eps, sides).rule
    rule_class = getattr(pf.rules, name)
    if name.startswith("posterior"):
        return rule_class(request.prior or ("point_laplace" if sides == 2 else "point_exponential"))
    if name == "max_entropy":
        return rule_class(request.penalty)
    parameters = (request.threshold, request.upper, request.rate)
    return rule_class(*(value for value in parameters if value is not None), sides=sides)


def _denoise_array(array: NamedArray, rule: Rule | None, request: DenoiseRequest) -> _DenoiseResult:
    values, channel_axis = array.extract_measurements(), array.channel_axis
    if request.method == "nearly-black":
        return _denoise_nearly_black(values, channel_axis, rule, request)
    estimates = pf.denoise.wavelet(
        values,
        request.sigma,
        rule=rule,
        wavelets=request.wavelet or None,
        levels=request.levels,
        invariant=not request.decimated,
        channel_axis=channel_axis,
    )
    if request.sigma is not None:
        return _DenoiseResult(estimates, [request.sigma])
    sigmas = pf.denoise.noise_level(values, channel_axis=channel_axis)
    return _DenoiseResult(estimates, np.ravel(sigmas).tolist())


def _denoise_nearly_black(
    values: Array, channel_axis: int | None, rule: Rule | None, request: DenoiseRequest
) -> _DenoiseResult:
    result = _DenoiseResult(np.empty(values.shape))
    input_channels = move_channels_first(validate_array(values), channel_axis)
    output_channels = move_channels_first(result.estimates, channel_axis)
    for channel, output_channel in zip(input_channels, output_channels, strict=True):
        background = fit_background(
            channel, request.sigma, request.baseline, request.window, request.sides
        )
        has_detected_dips = background.sides == 2 and request.sides is None
        channel_rule = _select_rule(request, sides=2) if has_detected_dips else rule
        output_channel[...] = shrink_to_baseline(channel, background, channel_rule)
        result.sigmas.append(background.sigma)
        result.baselines.append(float(np.mean(background.baseline)))
        result.is_two_sided |= background.sides == 2
        result.has_varying_baseline |= np.ndim(background.baseline) > 0
    local_sigmas = pf.denoise.noise_level(values, channel_axis=channel_axis)
    is_inflated = np.array(result.sigmas) > _DRIFT_NOISE_RATIO * local_sigmas
    result.has_drift = request.sigma is None and bool(np.any(is_inflated))
    return result


def _describe_method(request: DenoiseRequest) -> str:
    if request.method == "nearly-black":
        method = "nearly black" + {None: "", 1: ", one-sided", 2: ", two-sided"}[request.sides]
        default_rule = "one empirical Bayes prior"
    else:
        names = f" ({', '.join(request.wavelet)})" if request.wavelet else ""
        method = f"{'decimated' if request.decimated else 'translation-invariant'} wavelets{names}"
        default_rule = "an empirical Bayes prior for each sub-band"
    rule = f"the {request.rule} rule" if request.rule else default_rule
    return f"Method: {method}, with {rule}."


def _describe_result(array: NamedArray, result: _DenoiseResult, request: DenoiseRequest) -> str:
    shape = " x ".join(f"{length:,}" for length in array.values.shape or (1,))
    sigma_source = "estimated" if request.sigma is None else "given"
    clauses = [
        f"{shape} {array.values.dtype.name}",
        f"noise level {_format_channel_values(result.sigmas)} ({sigma_source})",
    ]
    if result.baselines:
        label = "mean baseline" if result.has_varying_baseline else "baseline"
        clauses.append(f"{label} {_format_channel_values(result.baselines)}")
    if result.is_two_sided and request.sides is None:
        clauses.append("dips kept")
    if missing_count := np.count_nonzero(np.isnan(result.estimates)):
        clauses.append(f"{missing_count:,} missing")
    if array.alpha_channels:
        clauses.append("alpha kept")
    if result.has_drift:
        clauses.append("the baseline seems to drift: try a smaller --window, or --method wavelet")
    if request.sigma is None and not any(result.sigmas):
        clauses.append("unchanged: if there is noise, give --sigma")
    return f"{array.name[0].upper()}{array.name[1:]}: {'; '.join(clauses)}."


def _truncate_lines(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LISTED_ARRAYS + 1:
        return lines
    return [*lines[:_MAX_LISTED_ARRAYS], f"And {len(lines) - _MAX_LISTED_ARRAYS:,} more."]


def _format_channel_values(values: list[float]) -> str:
    if len(values) > _MAX_LISTED_CHANNELS:
        return f"{min(values):.4g} to {max(values):.4g}"
    return ", ".join(f"{value:.4g}" for value in values)
