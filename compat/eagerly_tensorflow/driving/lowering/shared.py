"""The ops that mean the same to TensorFlow. A list is needed, since a user's op may share a name with one of its."""

_NAMES = """
Acos Acosh Add AddN AddV2 All Angle Any Asin Asinh Assert AssignAddVariableOp AssignSubVariableOp Atan Atan2 Atanh
AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BatchToSpaceND BiasAdd BiasAddGrad Bitcast BroadcastArgs
BroadcastGradientArgs BroadcastTo CheckNumerics Complex ComplexAbs ConcatOffset ConcatV2 Const Conv2D
Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 Cos Cosh
DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Div DivNoNan DynamicStitch
Eig Einsum Elu EluGrad EnsureShape Equal Erf Erfc Exp Expm1 Fill FloorMod Greater GreaterEqual Identity IdentityN Imag
InTopKV2 InvertPermutation L2Loss LeakyRelu LeakyReluGrad Less LessEqual ListDiff Log Log1p LogMatrixDeterminant
LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixBandPart MatrixDeterminant MatrixDiagPartV3 MatrixDiagV3 MatrixInverse
MatrixSetDiagV3 Max MaxPool3DGrad MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad Maximum Min Minimum
MirrorPad MirrorPadGrad Mul MulNoNan Neg NextAfter NoOp NotEqual OneHot OnesLike Pack Pad PadV2 PlaceholderWithDefault
Pow PreventGradient Qr RandomShuffle RandomStandardNormal RandomUniform RandomUniformInt Rank Real RealDiv Reciprocal
Relu Relu6 Relu6Grad ReluGrad Reshape ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad
ResourceApplyGradientDescent ResourceApplyMomentum ReverseV2 Roll Round Rsqrt Select SelectV2 SelfAdjointEigV2 Selu
SeluGrad Shape ShapeN Sigmoid SigmoidGrad Sin Sinh Size Slice Softmax SoftmaxCrossEntropyWithLogits Softplus
SoftplusGrad Softsign SoftsignGrad SpaceToBatchND SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt Square
SquaredDifference Squeeze StatelessRandomGetKeyCounter StatelessRandomNormalV2 StatelessRandomUniformIntV2
StatelessRandomUniformV2 StatelessShuffle StatelessTruncatedNormalV2 StopGradient StridedSlice StridedSliceGrad Sub Svd
Tan Tanh TensorStridedSliceUpdate Tile TopKV2 Transpose TruncatedNormal Unique Unpack VarIsInitializedOp VariableShape
Where ZerosLike
"""
SHARED = frozenset(_NAMES.split())
