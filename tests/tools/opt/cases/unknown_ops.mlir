// RUN: --pipeline --no-origins
// RUN: --emit mlir --kernel-generator triton
!vector = !torch.vtensor<[64],f32>
func.func @first(%x: !vector, %flag: !torch.bool) -> !vector {
  %0 = torch.aten.sin %x : !vector -> !vector
  %1 = torch.aten.exp %0 : !vector -> !vector
  %2 = torch.operator "torch.mine.shuffle"(%1) : (!vector) -> !vector
  "other.log"(%2) : (!vector) -> ()
  %3 = torch.aten.cos %2 : !vector -> !vector
  %4 = torch.prim.If %flag -> (!vector) {
    %5 = torch.aten.neg %3 : !vector -> !vector
    torch.prim.If.yield %5 : !vector
  } else {
    torch.prim.If.yield %1 : !vector
  }
  return %4 : !vector
}
func.func @second(%x: !vector) -> !vector {
  %0 = torch.aten.tanh %x : !vector -> !vector
  return %0 : !vector
}
