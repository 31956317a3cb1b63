//! The part of `<infiniband/mlx5dv.h>` that is needed to turn scatter-to-CQE off.

abi! {
    const u64 {
        MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1 << 0,
    }

    const u32 {
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3,
    }

    struct mlx5dv_dc_init_attr {
        dc_type: u32,
        dct_access_key: u64,
    }

    struct mlx5dv_qp_init_attr {
        comp_mask: u64,
        create_flags: u32,
        dc_init_attr: mlx5dv_dc_init_attr,
        send_ops_flags: u64,
    }
}
