// RUN: --convert-torch-to-mfuse --canonicalize
// RUN: --convert-torch-to-mfuse --canonicalize --mfuse-dvm-cluster --outline-mfuse-fused-subgraphs --no-origins
// RUN: --emit mlir --kernel-generator dvm
func.func @main(%x: !torch.vtensor<[8,4],f32>) -> !torch.vtensor<[8,4],f32> {
  %one = torch.constant.int 1
  %bias = torch.vtensor.literal(dense<[0.5, 1.0, 1.5, 2.0]> : tensor<4xf32>) : !torch.vtensor<[4],f32>
  %0 = torch.aten.add.Tensor %x, %bias, %one : !torch.vtensor<[8,4],f32>, !torch.vtensor<[4],f32>, !torch.int -> !torch.vtensor<[8,4],f32>
  %1 = torch.aten.relu %0 : !torch.vtensor<[8,4],f32> -> !torch.vtensor<[8,4],f32>
  return %1 : !torch.vtensor<[8,4],f32>
}
