"""Calls of NumPy's everyday functions, as text, and the arrays that they name."""

import re

import numpy as np

_rng = np.random.default_rng(0)
_gaps = np.where(_rng.random((9, 6)) < 0.3, np.nan, _rng.normal(size=(9, 6)))
_gaps[:, 2] = np.nan
ARRAYS = {
    "v": _rng.normal(size=23),
    "w": _rng.random(23) + 0.1,
    "t": np.cumsum(_rng.random(23) + 0.1),
    "k": _rng.integers(0, 5, 23),
    "a": _rng.normal(size=(9, 6)),
    "f": _rng.normal(size=(9, 6)).astype(np.float32),
    "g": _gaps,
    "n": _rng.integers(0, 2, (9, 3)),
    "s": _rng.normal(size=(5, 5)),
    "c": _rng.normal(size=(4, 5, 3)),
    "odd": np.array([1, np.inf, np.nan, -np.inf, 1, np.nan, 0]),
    "days": np.array(["2020-03-01", "NaT", "2019-01-05", "2020-03-01", "NaT"], "datetime64[D]"),
}

CALLS = """
nansum(g) nansum(g,0) nansum(k) nanprod(g,1) nancumsum(g,0) nancumprod(g) nanmax(g,0) nanmin(g,1,keepdims=True)
nanmax(days) nanmin(days) nanmin(k) nanargmax(g,1) nanargmin(g) nanmean(g,0) nanmean(f) nanmean(k) nanvar(g,0,ddof=1)
nanstd(g) nanstd(f,1) nanstd(k) nanmedian(g,0) nanmedian(f) nanquantile(g,[0,.3,1],1)
nanpercentile(g,40,0,keepdims=True) quantile(v,.3) quantile(g,[.1,.5],0) quantile(c,[[.2],[.9]],(0,2)) quantile(f,.5)
quantile(f//1,[.5],1) quantile(v,w/2) percentile(k,[25,75]) percentile(k,33,method='lower')
percentile(v,33,method='higher') percentile(f,9,method='nearest') percentile(v,33,method='midpoint')
average(v,weights=w) average(k) average(a,0,np.arange(9),True) average(f,1,None,True) cov(a) cov(f,rowvar=False)
cov(v,w) cov(v) cov(v,t,fweights=k,aweights=w) cov(a,bias=True) corrcoef(a.T) corrcoef(v,k) histogram(v) histogram(f,4)
histogram(k,5) histogram(g,4,(-1,1)) histogram(v,[-1,0,.5,3],weights=w) histogram(v*0) histogram(v,3,density=True)
histogram(v,t-3) histogram_bin_edges(v,3) histogram2d(v,w,(2,3)) histogramdd(c[0],2)
histogram2d(v,w,3,[[-1,1],[0,1]],True) digitize(v,[-1,0,1]) digitize(k,[3,2,1],True) digitize(g,t-3) bincount(k,v,7)
pad(a,1) pad(k,(2,0),constant_values=7) pad(a,((1,2),(0,3)),constant_values=((1,2),(3,4))) pad(a,2,'edge')
pad(a,(20,3),'reflect') pad(a,(3,20),'symmetric') pad(v,(30,1),'wrap') pad(k,2,'mean') pad(a,1,'maximum') pad(v>0,1)
pad(g,1,constant_values=np.nan) lib.stride_tricks.sliding_window_view(v,9)
lib.stride_tricks.sliding_window_view(a,(4,2)) lib.stride_tricks.sliding_window_view(a,9,0).mean(-1) convolve(v,w[:4])
convolve(v,[1,2,3,4],'same') convolve(k[:3],k,'valid') correlate(v,w[:4]) correlate(v[:4],w,'full')
correlate(v[:4],w,'same') correlate(v,w,'same') diff(a,2,0) diff(v>0) diff(v,prepend=0) diff(a,axis=0,append=a[:2])
ediff1d(a) gradient(a) gradient(k,2) gradient(f,.5,axis=0) gradient(v,t) gradient(v,t,edge_order=2)
gradient(a,2,3,edge_order=2) trapezoid(v,t) trapezoid(a,dx=.5,axis=0) interp(a,t-4,v) interp(g,[0,1],[2,5],-1,9)
interp([1,2.5],t,v) interp(t,t,k) unwrap(v*9) vander(v,3) vander(k,3,True) polyval([1,2,3],v) polyval(v[:3],a)
polyfit(t,v,2) polyfit(np.arange(9),a,1) polyfit(t,v,1,w=w) isclose(odd,odd) isclose(odd,odd,equal_nan=True)
isclose(k,2.00001) isclose(v,v+1e-6) nan_to_num(odd) nan_to_num(k) nan_to_num(odd,nan=5,posinf=6)
select([v<0,v<1],[k,v],9) select([k>2],[1]) choose(k%2,[v,w]) angle(v+1j*w,True) angle(v) isposinf(odd) isneginf(odd)
isreal(v) iscomplex(v+1j*k) fix(v*3) isnat(days) float_power(k,2) heaviside(k-2.,.5) unique(odd)
unique(odd,True,True,True) unique(odd,equal_nan=False) unique(n,return_inverse=True) unique(days)
unique(k,return_counts=True) unique(n,True,True,True,0) unique(n,axis=1) unique_counts(k) unique_inverse(k)
unique_values(k*0) lexsort((v,k)) lexsort(n.T) partition(v,4)[4] argpartition(a,2,0)[2] union1d(k,[9]) intersect1d(k,n)
setdiff1d(k,[2]) isin(k,[1,3]) argwhere(a>0) flatnonzero(a>0) unravel_index(k,(2,3)) ravel_multi_index((k,k),(5,6))
delete(v,3) delete(a,[0,-2],0) delete(a,slice(1,4),1) delete(v,k) delete(v,v>0) insert(v,2,9) insert(a,1,a[:,0],1)
insert(v,[5,0,5],[1,2,3]) insert(a,[9],a[:2],0) compress(a[:,0]>0,a,0) extract(a>0,a) rot90(a) rot90(c,-1,(2,1))
atleast_3d(v) dstack([a,a]) block([[s,s],[s[0],v[:5]]]) zeros_like(k,shape=(2,3)) diag(v,2) diag(v,-1) fft.fftn(c)
fft.ifftn(c) fft.rfftn(c) fft.irfftn(c) fft.hfft(v) fft.ihfft(v) fft.fftshift(a) fft.ifftshift(a,0) cross(c,c[0])
cross(n,[1,2,3]) kron(a,n) kron(v,s) linalg.svd(a,compute_uv=False) linalg.qr(a,'r')**2 linalg.pinv(a,.5)
linalg.matrix_rank(a,2.) linalg.cond(a) linalg.cond(s,1) linalg.eig(s)[0] linalg.eigvals(s+s.T)
linalg.multi_dot([a.T,a,a.T]) linalg.cross(c,c[0]) linalg.matmul(s,s) linalg.matrix_transpose(c) linalg.outer(v,w)
linalg.tensordot(a,a) linalg.trace(c) linalg.vecdot(a,a) linalg.diagonal(c,offset=1) add.reduceat(v,[2,5,5,20])
maximum.reduceat(a,[0,2,2],1) minimum.reduceat(k,[0,9])
mean(v>0) std(k.astype(np.uint8)) median(k.astype(np.int8)) gradient(g,np.arange(9),axis=0)
sum(a,0,where=a>0,initial=2) prod(k,where=k>0) mean(g,1,where=g>0) max(g,0,where=g>0,initial=0) min(k,initial=-1)
max(a>1,0) std(v+1j*w) var(a,correction=1) median(a,overwrite_input=True) nanmedian(odd[:2]) add(k,k,dtype=float)
add(a>0,f>0) multiply(a>0,f>0) maximum(a>0,True) minimum(a>0,f>0) fmod(v,-.3) fmod(k-2,2) sinc(k/4) dsplit(c,3)
maximum.accumulate(v) fmin.accumulate(g,1) logical_or.accumulate(v>1) fmax.reduce(g) add.reduce(k,dtype=float)
divide(a,f,out=a*0,where=f>0) linspace(v[0],2,5) concatenate((k,k),dtype=float) reshape(c,(10,-1),'F') ravel(a,'F')
copy(c.T) copy(v.T) copy(a.flatten('F')) copy(a.reshape(3,-1,order='F')) copy(divmod(k,2)[1])
copy((a>0)*(f>0)) lib.stride_tricks.sliding_window_view(a[::-1,1:].T,3,1) lib.stride_tricks.sliding_window_view(days,2)
""".split()  # noqa: SIM905

# Each changes its first argument.
WRITES = """
add.at(w,k,v) add.at(k,k,1) add.at(a,(k,k),v) add.at(a,k[:9],a*2) subtract.at(a,np.s_[:,[0,0]],1) add.at(v,3,1)
maximum.at(w,k,v) minimum.at(w,-k,v) maximum.at(a,k[:9],g) minimum.at(a,(k,k),v) maximum.at(v,v<0,-.5)
copyto(a,g,where=g>0) putmask(a,a>0,f) fill_diagonal(a,7) put_along_axis(a,n,9,1) nan_to_num(g,False)
""".split()  # noqa: SIM905


def named(call):
    """The arrays that a call names, the first first."""
    return {name: ARRAYS[name].copy() for name in re.findall(r"(?<![.\w'])[a-z]+\b", call) if name in ARRAYS}


def results(call, arrays):
    """As a flat list."""
    found = eval(f"np.{call}", {"np": np, **arrays})
    return _flat(next(iter(arrays.values())) if call in WRITES else found)


def _flat(nest):
    return [leaf for each in nest for leaf in _flat(each)] if isinstance(nest, list | tuple) else [nest]
