! simulation.f90 with a GPU for each rank. The fields and the gradient stay there, so MPI must be GPU-aware.
!
!     make gpus
!
!     ranks 2: the weights are in build/two_gpus.safetensors
program simulation_gpu
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi
  use openacc
  use flux
  implicit none

  integer, parameter :: points = 1001, steps = 500
  character(len=256) :: device, checkpoint
  integer :: rank, ranks, node, gpu, status

  call MPI_Init(status)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, status)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
  call MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, node, status)
  call MPI_Comm_rank(node, gpu, status)
  if (acc_get_device_type() == acc_device_nvidia) call acc_set_device_num(gpu, acc_device_nvidia)
  write (device, '(a, i0)') "cuda:", gpu
  call get_command_argument(1, checkpoint)
  call simulate(first=rank*points/ranks + 1, last=(rank + 1)*points/ranks)
  call MPI_Finalize(status)

contains

  subroutine simulate(first, last)
    integer, intent(in) :: first, last
    real(real64) :: x(2, first:last), y(1, first:last), gradient(flux_gradient_size), position
    type(flux_t) :: net
    character(len=500) :: message
    integer :: rows, step, i

    !$acc data create(x, y, gradient)
    call net%open(device=device, stat=status, errmsg=message)
    if (status /= 0) error stop trim(message)
    do step = 1, steps
      !$acc parallel loop private(position)
      do i = first, last
        position = 2*acos(-1.0_real64)*i/points
        x(1, i) = sin(position - 0.01_real64*step)
        x(2, i) = cos(3*position + 0.02_real64*step)
        y(1, i) = x(1, i)**2/2 - 0.3_real64*tanh(2*x(2, i))
      end do

      !$acc host_data use_device(x, y, gradient)
      call net%gradient(x, y, gradient, rows)  ! it waits, since `rows` is the host's, so MPI finds it done
      call MPI_Allreduce(MPI_IN_PLACE, gradient, size(gradient), MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, status)
      call net%apply(gradient, points)
      !$acc end host_data
    end do

    if (rank == 0) call net%save(checkpoint)
    if (rank == 0) print '(a, i0, 2a)', "ranks ", ranks, ": the weights are in ", trim(checkpoint)
    call net%close()
    !$acc end data
  end subroutine
end program
