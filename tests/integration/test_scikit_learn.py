"""scikit-learn, unchanged, on tensors that live on a worker or on a mesh."""

import numpy as np
import pytest
from sklearn import config_context, metrics
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import (
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.metrics.pairwise import additive_chi2_kernel, chi2_kernel
from sklearn.metrics.tests.test_common import array_api_metric_checkers
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, cross_val_predict, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KernelCenterer,
    LabelBinarizer,
    LabelEncoder,
    MinMaxScaler,
    Normalizer,
    PolynomialFeatures,
    StandardScaler,
    label_binarize,
)
from sklearn.utils import _safe_indexing
from sklearn.utils._array_api import _fill_diagonal
from sklearn.utils.estimator_checks import check_array_api_input

import eagerly as eg
from eagerly._distributed.mesh import splits
from support import T1, TASKS

pytestmark = [
    pytest.mark.usefixtures("module_ctx"),
    pytest.mark.filterwarnings("ignore:::sklearn"),
]

ESTIMATORS = [
    Binarizer(),
    CalibratedClassifierCV(LinearDiscriminantAnalysis(), method="temperature", cv=2),
    FeatureUnion([("scaled", StandardScaler()), ("signs", Binarizer())]),
    GaussianMixture(2, init_params="random", reg_covar=0.1, max_iter=5),
    GaussianMixture(2, init_params="random", covariance_type="diag", max_iter=5),
    GaussianMixture(2, init_params="random_from_data", covariance_type="spherical", max_iter=5),
    GaussianNB(),
    KernelCenterer(),
    LinearDiscriminantAnalysis(),
    LogisticRegression(max_iter=5),
    MinMaxScaler(),
    Normalizer(),
    Nystroem(n_components=5),
    PCA(2, svd_solver="full"),
    PCA(2, svd_solver="covariance_eigh"),
    PCA(2, svd_solver="randomized", power_iteration_normalizer="QR"),
    PoissonRegressor(max_iter=5),
    PolynomialFeatures(),
    Ridge(solver="svd"),
    RidgeClassifier(solver="svd"),
    RidgeClassifierCV(),
    RidgeCV(),
    StandardScaler(),
]


def name_of(each):
    return type(each).__name__ if hasattr(each, "fit") else getattr(each, "func", each).__name__


def on_worker(*arrays):
    return [eg.asarray(array, device=T1) for array in arrays]


def classification(rows, columns=10):
    return make_classification(rows, columns, n_informative=4, n_redundant=0, n_classes=3, random_state=0)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=name_of)
def test_estimator_passes_scikit_learns_own_check(estimator):
    # In float64 the check asks more digits of a calibration than its optimiser finds. A test below covers that dtype.
    dtype = "float32" if isinstance(estimator, CalibratedClassifierCV) else "float64"
    check_array_api_input(name_of(estimator), estimator, "eagerly", T1, dtype, check_values=True)


# Their own check also tries them with dispatch off, where compiled code refuses any read-only array, NumPy's too.
NEED_WRITABLE_ARRAYS = [additive_chi2_kernel, chi2_kernel]


@pytest.mark.parametrize("metric", [m for m in array_api_metric_checkers if m not in NEED_WRITABLE_ARRAYS], ids=name_of)
def test_metric_passes_scikit_learns_own_check(metric):
    array_api_metric_checkers[metric][0](metric, "eagerly", T1, "float64")


def fitted(estimator, method="predict"):
    return lambda x, y: getattr(clone(estimator).fit(x, y), method)(x)


USES = {
    "chi2_kernel": lambda x, y: chi2_kernel(abs(x)) + additive_chi2_kernel(abs(x)),
    "calinski_harabasz_score": metrics.calinski_harabasz_score,
    "davies_bouldin_score": metrics.davies_bouldin_score,
    "LabelEncoder": lambda x, y: LabelEncoder().fit_transform(y * 3),
    "LabelBinarizer": lambda x, y: LabelBinarizer().fit_transform(y),
    "train_test_split": lambda x, y: train_test_split(x, y, stratify=y, random_state=0)[0],
    "cross_val_predict": lambda x, y: cross_val_predict(LinearDiscriminantAnalysis(), x, y, cv=2),
    "GridSearchCV": fitted(GridSearchCV(Ridge(solver="svd"), {"alpha": [0.1, 100]}, cv=2)),
    "RandomizedSearchCV": fitted(RandomizedSearchCV(GaussianNB(), {"var_smoothing": [1e-9, 1]}, n_iter=2, cv=2)),
    "Pipeline": fitted(make_pipeline(StandardScaler(), PCA(3), LinearDiscriminantAnalysis()), "predict_proba"),
    "alpha for each target": lambda x, y: RidgeCV((0.1, 0.3), alpha_per_target=True).fit(x[:, 2:], x[:, :2]).alpha_,
    "distances in threads": lambda x, y: metrics.pairwise_distances(x, x + 1, n_jobs=4),
    "tied mixture": fitted(GaussianMixture(2, covariance_type="tied", init_params="random", random_state=0), "score"),
}


@pytest.mark.parametrize("name", USES)
def test_tool_gives_numpys_answer_on_the_worker(name):
    x, y = classification(40)
    expected = USES[name](x, y)
    with config_context(array_api_dispatch=True):
        found = USES[name](*on_worker(x, y))
    assert isinstance(found, float) or str(found.device) == T1
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def with_a_constant_column():
    x, _ = classification(60, 4)
    x[:, 2] = 0
    return x


@pytest.mark.parametrize("x", [classification(60, 4)[0], with_a_constant_column()], ids=["regular", "singular"])
def test_mixture_adds_its_regularisation_through_a_view(x, device):
    mixture = GaussianMixture(2, init_params="random", random_state=0, max_iter=5, reg_covar=1e-3)
    with config_context(array_api_dispatch=True):
        found = clone(mixture).fit(eg.asarray(x))
    np.testing.assert_allclose(found.covariances_, mixture.fit(x).covariances_, rtol=1e-9)
    assert float(found.lower_bound_) == pytest.approx(mixture.lower_bound_, rel=1e-9)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_mixture_explains_a_singular_covariance_and_leaves_no_error_behind(covariance_type, device, module_ctx):
    mixture = GaussianMixture(2, covariance_type=covariance_type, init_params="random", random_state=0, reg_covar=0)
    with config_context(array_api_dispatch=True), pytest.raises(ValueError, match="increase reg_covar"):
        mixture.fit(eg.asarray(with_a_constant_column()))
    module_ctx.sync()


def test_scikit_learn_writes_through_the_users_view_when_told_not_to_copy():
    (whole,) = on_worker(np.full((4, 2), 0.5))
    with config_context(array_api_dispatch=True):
        part = Binarizer(copy=False).fit_transform(whole[:2])
    assert (part.numpy() == 1).all()
    assert whole.numpy()[:, 0].tolist() == [1, 1, 0.5, 0.5]


def test_scikit_learns_write_to_a_slice_keeps_what_the_user_did_to_it():
    (whole,) = on_worker(np.ones((2, 2)))
    with config_context(array_api_dispatch=True):
        part = _safe_indexing(whole, slice(1), axis=1)
        part += 1
        _fill_diagonal(part, 0, eg)
    assert part.numpy().tolist() == [[0], [2]]
    assert whole.numpy().tolist() == [[0, 1], [2, 1]]


@pytest.mark.parametrize("estimator", [each for each in ESTIMATORS if name_of(each) != "KernelCenterer"], ids=name_of)
def test_the_users_tensors_are_left_as_they_were(estimator):
    arrays = classification(30)
    x, y = map(eg.asarray, arrays)
    with config_context(array_api_dispatch=True):
        model = clone(estimator).fit(x, y)
        model.predict(x) if hasattr(model, "predict") else model.transform(x)
    np.testing.assert_equal((x.numpy(), y.numpy()), arrays)


def test_the_users_own_callback_gets_eagerlys_defaults():
    def share(x):
        return x / eg.sum(x) + eg.zeros(1) + eg.asarray([0.5])

    with config_context(array_api_dispatch=True):
        assert FunctionTransformer(share).fit_transform(*on_worker([[1, 3]])).dtype == eg.float32


@pytest.mark.parametrize(
    "metric", [metrics.accuracy_score, metrics.balanced_accuracy_score, metrics.mean_squared_error, metrics.r2_score]
)
def test_scores_of_integers_have_numpys_precision(metric):
    truth, guess = np.random.default_rng(0).integers(3, size=(2, 31))
    with config_context(array_api_dispatch=True):
        assert metric(*on_worker(truth, guess)) == pytest.approx(metric(truth, guess), rel=1e-13)


def test_calibrated_probabilities_are_in_the_dtype_of_the_data():
    x, y = classification(40)
    probabilities = fitted(CalibratedClassifierCV(GaussianNB(), method="temperature", cv=2), "predict_proba")
    with config_context(array_api_dispatch=True):
        found = probabilities(*on_worker(x, y))
    assert found.dtype == eg.float64
    # The temperature is the place of a minimum, which can be found to only half of float64's digits.
    np.testing.assert_allclose(found, probabilities(x, y), rtol=1e-6)


def test_classes_that_are_text_are_refused_in_scikit_learns_words():
    with config_context(array_api_dispatch=True), pytest.raises(ValueError, match="`classes` contains unsupported"):
        label_binarize(*on_worker([1, 0]), classes=["yes", "no"])


@pytest.mark.parametrize("estimator", [each for each in ESTIMATORS if name_of(each) != "KernelCenterer"], ids=name_of)
def test_data_stays_on_the_worker(estimator, module_ctx):
    x, y = on_worker(*classification(2000, 24))
    before = module_ctx.stats()[TASKS[1]]["bytes_sent"]
    with config_context(array_api_dispatch=True):
        model = clone(estimator).fit(x, y)
        result = model.predict(x) if hasattr(model, "predict") else model.transform(x)
    assert str(result.device) == T1
    assert module_ctx.stats()[TASKS[1]]["bytes_sent"] - before < x.size * x.dtype.itemsize / 4


@pytest.fixture
def mesh(module_ctx, monkeypatch):
    """It splits a column of the data below, and refuses to gather a quarter of that data."""
    monkeypatch.setattr(splits, "SPLIT_FROM", 12_000)
    monkeypatch.setattr(splits, "GATHER_LIMIT", 96_000)
    return eg.Mesh(module_ctx.tasks("worker"))


@pytest.mark.parametrize("estimator", [each for each in ESTIMATORS if name_of(each) != "KernelCenterer"], ids=name_of)
def test_estimator_gives_numpys_answer_and_its_data_stays_split(estimator, mesh, monkeypatch):
    def fit_and_apply(x, y):
        model = clone(estimator)
        model.set_params(**{"random_state": 0} if "random_state" in model.get_params() else {}).fit(x, y)
        return next(getattr(model, name) for name in ("predict_proba", "predict", "transform") if hasattr(model, name))(
            x
        )

    x, y = classification(2000, 24)
    tensors, fetched = [mesh.shard(x), mesh.shard(y)], []
    backend = type(tensors[0]._value.backend)
    with config_context(array_api_dispatch=True), monkeypatch.context() as patch:
        download = backend.download
        patch.setattr(backend, "download", lambda self, x: fetched.append(x.spec.nbytes) or download(self, x))
        found = fit_and_apply(*tensors)
    assert sum(fetched) < x.nbytes / 4
    assert (found.device, found.sharding.axis) == (tensors[0].device, 0)
    np.testing.assert_allclose(found, fit_and_apply(x, y), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", USES)
def test_tool_gives_numpys_answer_on_a_mesh(name, mesh):
    x, y = classification(40)
    with config_context(array_api_dispatch=True):
        found = USES[name](mesh.shard(x), mesh.shard(y))
    assert isinstance(found, float) or found.sharding is not None
    np.testing.assert_allclose(found, USES[name](x, y), rtol=1e-9, atol=1e-12)
