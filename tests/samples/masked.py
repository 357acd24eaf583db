from math import inf, nan

import rillflow as flow
from tests.table import COMPLEX, T, call, given, mask, op, refused

X = T(3, 4)
SOME = given([[True, False, True, True], [False, True, True, False], [True, True, True, True]])
ROW = given([True, False, True, True])
SPOILED = given([[1.0, nan, 3.0, -2.0], [0.5, inf, 2.0, 4.0]], "float32", grad=False)
ALONG = (
    call(X, 1, mask=SOME),
    call(T(2, 3, 4), -1, mask=ROW),
    call(X, 0),
    call(T(3, 4, dtype="float32"), 1, dtype=flow.float64, mask=SOME),
    call(SPOILED, 1, mask=ROW),
    refused("mask must broadcast to the input's shape", X, 1, mask=mask(2, 3, 4)),
    refused("mask must broadcast to the input's shape", X, 1, mask=mask(3)),
)
KEPT = call(X, 0, keepdim=True, mask=SOME)
NONE_CHOSEN = call(T(2, 2, dtype="float32", grad=False), 1, mask=given([[True], [False]]))
SEVERAL = call(T(2, 3, 4), (0, 2), mask=SOME), call(X, mask=SOME)

op("masked.sum masked.prod masked.mean", *ALONG, KEPT, NONE_CHOSEN, *SEVERAL)
op("masked.amax masked.amin masked.logsumexp", *ALONG, KEPT, NONE_CHOSEN, *SEVERAL)
op("masked.argmax masked.argmin", *ALONG, KEPT, call(X, mask=SOME))
op("masked.cumsum masked.cumprod", *ALONG, NONE_CHOSEN)
op("masked.softmax masked.softmin", *ALONG, NONE_CHOSEN)
op("masked.log_softmax", *ALONG, NONE_CHOSEN)
op("masked.median", *ALONG[:3], *ALONG[4:], KEPT, NONE_CHOSEN, lacks=COMPLEX)
op(
    "masked.var masked.std",
    *ALONG,
    KEPT,
    NONE_CHOSEN,
    *SEVERAL,
    call(X, 1, False, mask=SOME),
    call(X, 1, correction=0.5, mask=SOME),
)
op(
    "masked.norm masked.normalize",
    *(call(X, order, 1, mask=SOME) for order in (2.0, 1, 3, inf)),
    call(SPOILED, 2, -1, mask=ROW),
    call(X, 2, 0),
)
NO_INFINITY = dict.fromkeys(
    ("complex64", "refusals"), "PyTorch cannot mask with a complex infinity"
)
op("masked.norm masked.normalize", call(X, -inf, 1, mask=SOME), differs=NO_INFINITY)
op("masked.norm", call(X, mask=SOME), call(X, 0, (0, 1), keepdim=True, mask=ROW))
op("masked.normalize", call(X, 2, 1, eps=2.5, mask=SOME))
op(
    "masked.logaddexp",
    call(X, T(4), input_mask=SOME),
    call(X, X, input_mask=ROW, other_mask=given([[True], [True], [True]])),
    differs=NO_INFINITY
    | {"derivatives": "PyTorch's second is NaN; tests/test_masked.py checks ours"},
)
op("masked.logaddexp", call(X, T(4)))
